"""Assigns a worker's simulators to scenes, which they load in the background."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from navigation.simulators import Simulator, SimulatorError
from pipelines.data.scenes import download_scene
from pipelines.rollout.episode import EpisodeRollout

R = TypeVar("R")

MIN_EPISODES_PER_SIMULATOR = 4
"""A scene gets a replica only if each of its simulators has more episodes than this."""
REASSIGNMENT_RATIO = 2
"""A replica moves to a scene that has this many times its own scene's episodes for each simulator."""


class _SimulatorThread:
    """A simulator, and the thread that makes its requests."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self.executor = ThreadPoolExecutor(1)
        self.scene: Path | None = None
        self.loading: Future[None] = Future()
        self._download_scene = functools.lru_cache(1)(download_scene)

    def start_loading(self, scene: Path) -> None:
        self.loading.cancel()
        self.scene = scene
        self.loading = self.executor.submit(lambda: self.simulator.load(self._download_scene(scene)))

    def is_loaded(self) -> bool:
        return self.loading.done() and not self.loading.exception()


class SimulatorPool:
    """Distributes rollouts over `simulators`, each of which runs on its own thread.

    A simulator holds no episode, so any simulator that has loaded a scene can serve that scene's episodes.

    A scene keeps its first simulator while it has episodes. With `replicate`, the simulators that no
    scene needs load replicas of the scenes with the most episodes, and share their requests.
    """

    def __init__(self, simulators: Sequence[Simulator], replicate: bool) -> None:
        self._threads = [_SimulatorThread(simulator) for simulator in simulators]
        self._replicate = replicate
        self._idle = list(self._threads)
        self._assigned: dict[Path, list[_SimulatorThread]] = {}

    def __len__(self) -> int:
        return len(self._threads)

    def assign_scenes(self, episode_counts: Mapping[Path, int]) -> list[Path]:
        """Start to load scenes in the order of `episode_counts`. Returns the scenes that have a simulator."""
        for scene in [scene for scene in self._assigned if scene not in episode_counts]:
            self._idle += self._assigned.pop(scene)
        for scene in episode_counts:
            if scene not in self._assigned and not self._add_simulator(scene, episode_counts, math.inf):
                break
        while self._replicate and self._assigned:
            loads = {scene: episode_counts[scene] / len(group) for scene, group in self._assigned.items()}
            scene = max(loads, key=loads.__getitem__)
            if loads[scene] <= MIN_EPISODES_PER_SIMULATOR:
                break
            if not self._add_simulator(scene, episode_counts, loads[scene] / REASSIGNMENT_RATIO):
                break
        return list(self._assigned)

    def is_loading(self, scene: Path) -> bool:
        """Return whether the first simulator of the assigned `scene` is still loading it."""
        return not self._assigned[scene][0].loading.done()

    def wait_for_scene(self, scene: Path) -> tuple[Simulator, SimulatorError | None]:
        """Wait for `scene` to load. Returns its first simulator, and the error if loading failed."""
        thread = self._assigned[scene][0]
        try:
            thread.loading.result()
        except SimulatorError as error:
            self._idle += self._assigned.pop(scene)  # Later episodes of the scene try again.
            return thread.simulator, error
        return thread.simulator, None

    def map_rollouts(
        self, function: Callable[[Simulator, list[EpisodeRollout]], R], rollouts: Sequence[EpisodeRollout]
    ) -> list[R]:
        """Split each scene's `rollouts` among its simulators, and call `function` on the batches in parallel.

        Returns the result of each call.
        """
        futures = []
        for scene, group in self._assigned.items():
            scene_rollouts = [rollout for rollout in rollouts if rollout.task.scene == scene]
            if not scene_rollouts:
                continue
            threads = [thread for thread in group if thread.is_loaded()]
            batch_size = math.ceil(len(scene_rollouts) / len(threads))
            for thread, start in zip(threads, range(0, len(scene_rollouts), batch_size), strict=False):
                batch = scene_rollouts[start : start + batch_size]
                futures.append(thread.executor.submit(function, thread.simulator, batch))
        return [future.result() for future in futures]

    def close(self) -> None:
        """Wait for the requests in progress. The simulators stay open."""
        for thread in self._threads:
            thread.executor.shutdown(cancel_futures=True)

    def _add_simulator(self, scene: Path, episode_counts: Mapping[Path, int], max_load: float) -> bool:
        """Give `scene` an idle simulator, or else a replica. Returns whether there was one.

        The replica's scene must be left with fewer than `max_load` episodes for each simulator.
        """
        if self._idle:
            thread = min(self._idle, key=lambda thread: (thread.scene != scene, thread.loading.running()))
            self._idle.remove(thread)
        else:
            loads = {
                donor: episode_counts[donor] / (len(group) - 1)
                for donor, group in self._assigned.items()
                if len(group) > 1
            }
            if min(loads.values(), default=math.inf) >= max_load:
                return False
            thread = self._assigned[min(loads, key=loads.__getitem__)].pop()
        thread.start_loading(scene)
        self._assigned.setdefault(scene, []).append(thread)
        return True
