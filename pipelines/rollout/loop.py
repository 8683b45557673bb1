"""The batched rollout loop: several simulators render in parallel, and one agent decides for all episodes."""

import collections
import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from navigation.simulators import Simulator, SimulatorError
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rollout.controllers import AgentController, Controller, Proposal
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from pipelines.rollout.simulator_pool import SimulatorPool
from prospect.images import encode_image

if TYPE_CHECKING:
    from model.agent import Agent

Proposals = Mapping[EpisodeRollout, Proposal | None]
"""The controller's proposal for each rollout. The values are None if there is no controller."""


class AgentBatch(NamedTuple):
    """The input of one agent step."""

    rollouts: Sequence[EpisodeRollout] = ()
    frames: np.ndarray | None = None
    """The observations, as uint8 [rollouts, height, width, 3]. None if no controller needs them."""


class RolloutLoop:
    """Rolls out queued episodes with `agent` or another `Controller`, or with the expert alone if it is None.

    An episode that ends is replaced in the same step. A simulator request that fails ends only the
    rollouts that it was made for.

    In lockstep, each of up to `len(simulators)` scenes has up to `batch` episodes, and the agent and the
    simulators alternate. The agent's batches then depend only on the tasks.

    With `overlap`, there are up to `batch` episodes in all. The agent processes half of them while the
    simulators advance and render the other half, and no step waits for a scene while other episodes can run.

    `max_episodes` further limits the episodes in progress, for a server with few sessions.
    """

    def __init__(
        self,
        simulators: Sequence[Simulator],
        agent: "Agent | Controller | None",
        config: RolloutConfig,
        batch: int,
        overlap: bool = False,
        max_episodes: int | None = None,
    ) -> None:
        self.controller = agent if agent is None or isinstance(agent, Controller) else AgentController(agent)
        self._needs_frames = bool(self.controller and self.controller.needs_frames)
        self._config = config
        self._scene_capacity = batch
        self._overlap = overlap and (self._needs_frames or not self.controller)
        capacity = batch if self._overlap else batch * len(simulators)
        self.capacity = min(capacity, max_episodes or capacity)
        """The maximum number of episodes in progress, and so of the agent's streams."""
        self.turn_count = 0
        self.agent_seconds = 0.0
        self._simulators = SimulatorPool(simulators, replicate=self._overlap)
        self._executor = ThreadPoolExecutor(1)
        self._queued: dict[Path, collections.deque[EpisodeTask]] = {}
        self._active_counts = collections.Counter[Path]()
        # An active rollout is in exactly one of the next three collections.
        self._observations: dict[EpisodeRollout, np.ndarray | None] = {}
        self._next_batch = AgentBatch()
        self._proposals: Proposals = {}

    def __len__(self) -> int:
        """The number of episodes that are queued or in progress."""
        return self._count_episodes().total()

    def add_tasks(self, tasks: Iterable[EpisodeTask]) -> None:
        """Queue the tasks, and start to load their scenes."""
        for task in tasks:
            self._queued.setdefault(task.scene, collections.deque()).append(task)
        self._assign_scenes()

    def needs_tasks(self, prefetch_count: int) -> bool:
        """Return whether the loop has fewer than `capacity + prefetch_count` episodes.

        Returns False while any of their scenes lacks a simulator.
        """
        counts = self._count_episodes()
        return counts.total() < self.capacity + prefetch_count and len(counts) <= len(self._simulators)

    def step(self) -> list[EpisodeRollout]:
        """Run the simulators once and the agent once. Returns the rollouts that ended."""
        try:
            return self._step_overlapped() if self._overlap and self._needs_frames else self._step_lockstep()
        except BaseException:
            if self.controller:
                self.controller.abort_rollouts()
            raise

    def run(self) -> Iterator[EpisodeRollout]:
        """Step until no episode is left, and yield each rollout as it ends."""
        while self:
            yield from self.step()

    def close(self) -> None:
        """Stop the loop's threads. The simulators stay open."""
        self._executor.shutdown()
        self._simulators.close()

    def _count_episodes(self) -> collections.Counter[Path]:
        queued_counts = {scene: len(tasks) for scene, tasks in self._queued.items()}
        return self._active_counts + collections.Counter(queued_counts)

    def _assign_scenes(self) -> list[Path]:
        counts = {scene: min(count, self._scene_capacity) for scene, count in self._count_episodes().items()}
        return self._simulators.assign_scenes(counts)

    def _step_overlapped(self) -> list[EpisodeRollout]:
        batch = self._next_batch
        simulation = self._executor.submit(self._run_simulators, self._proposals, 0.5)
        self._proposals = self._run_controller(batch)
        ended, self._next_batch = simulation.result()
        self._release_rollouts(ended)
        return ended

    def _step_lockstep(self) -> list[EpisodeRollout]:
        ended, batch = self._run_simulators(self._proposals, 1)
        self._release_rollouts(ended)
        self._proposals = self._run_controller(batch)
        return ended

    def _run_controller(self, batch: AgentBatch) -> Proposals:
        """Run one agent step. The controller is used only on the thread that calls `step`."""
        if not self.controller or not batch.rollouts:
            return dict.fromkeys(batch.rollouts)
        start_time = time.perf_counter()
        proposals = self.controller.propose_chunks(batch.rollouts, batch.frames)
        self.agent_seconds += time.perf_counter() - start_time
        self.turn_count += len(proposals)
        return dict(zip(batch.rollouts, proposals, strict=True))

    def _release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        if self.controller:
            self.controller.release_rollouts(rollouts)

    def _run_simulators(
        self, proposals: Proposals, batch_fraction: float
    ) -> tuple[list[EpisodeRollout], AgentBatch]:
        """Execute `proposals`, replace the episodes that end, and render.

        Returns the rollouts that ended, and the agent's next batch, which has up to `batch_fraction` of the
        active rollouts.
        """
        rollouts = list(proposals)
        self._simulators.map_rollouts(functools.partial(_advance_rollouts, self._config, proposals), rollouts)
        ended = self._remove_ended(rollouts)
        rollouts += self._start_episodes(has_ended=bool(ended))
        self._observe_rollouts([rollout for rollout in rollouts if not rollout.outcome])
        ended += self._remove_ended(rollouts)

        batch_size = math.ceil(batch_fraction * self._active_counts.total())
        batch = list(itertools.islice(self._observations, batch_size))
        observations = [self._observations.pop(rollout) for rollout in batch]
        stacked_frames = (
            np.stack(cast("list[np.ndarray]", observations)) if self._needs_frames and batch else None
        )
        return ended, AgentBatch(batch, stacked_frames)

    def _observe_rollouts(self, rollouts: list[EpisodeRollout]) -> None:
        if self.controller and not self._needs_frames and not self._config.frames:
            self._observations |= dict.fromkeys(rollouts)
            return
        render = functools.partial(_render_observations, self._config)
        for frames in self._simulators.map_rollouts(render, rollouts):
            self._observations |= frames

    def _remove_ended(self, rollouts: list[EpisodeRollout]) -> list[EpisodeRollout]:
        """Remove the rollouts that have ended from `rollouts`, and return them."""
        ended = [rollout for rollout in rollouts if rollout.outcome]
        rollouts[:] = [rollout for rollout in rollouts if not rollout.outcome]
        self._active_counts -= collections.Counter(rollout.task.scene for rollout in ended)
        return ended

    def _start_episodes(self, has_ended: bool) -> list[EpisodeRollout]:
        """Fill the free capacity. If a scene fails to load, all of its queued episodes start as failed.

        With overlap, this waits for a scene only if no rollout is active and `has_ended` is False.
        """
        rollouts = []
        for scene in self._assign_scenes():
            queue = self._queued.get(scene)
            has_other_work = self._overlap and (has_ended or self._active_counts)
            if not queue or (has_other_work and self._simulators.is_loading(scene)):
                continue
            simulator, error = self._simulators.wait_for_scene(scene)
            while queue and (error or self._has_capacity(scene)):
                rollouts.append(EpisodeRollout(queue.popleft(), simulator, self._config))
                self._active_counts[scene] += 1
                if error:
                    rollouts[-1].mark_failed(error)
            if not queue:
                del self._queued[scene]
        return rollouts

    def _has_capacity(self, scene: Path) -> bool:
        counts = self._active_counts
        return counts[scene] < self._scene_capacity and counts.total() < self.capacity


def roll_out(
    tasks: Sequence[EpisodeTask],
    simulators: Sequence[Simulator],
    agent: "Agent | Controller | None",
    config: RolloutConfig,
    batch: int,
    overlap: bool = False,
) -> Iterator[EpisodeRollout]:
    """Run `tasks` in a new `RolloutLoop` with the given arguments, and yield each rollout as it ends."""
    with contextlib.closing(RolloutLoop(simulators, agent, config, batch, overlap)) as loop:
        loop.add_tasks(tasks)
        yield from loop.run()


def _advance_rollouts(
    config: RolloutConfig, proposals: Proposals, simulator: Simulator, rollouts: list[EpisodeRollout]
) -> None:
    """Execute one turn of each rollout, and store the final frame of those that end."""
    for rollout in rollouts:
        if rollout.outcome:  # The controller has marked it as failed.
            continue
        proposal = proposals[rollout]
        rollout.simulator = simulator
        if proposal and proposal.logits is not None and not config.expert:
            rollout.logits.append(proposal.logits)
        try:
            rollout.advance(proposal.chunk if proposal else None)
        except SimulatorError as error:
            rollout.mark_failed(error)
    if config.frames:
        ended = [rollout for rollout in rollouts if rollout.outcome and not rollout.failure]
        _render_views(
            config, simulator, [rollout for rollout in ended if len(rollout.frames) == len(rollout.executed)]
        )


def _render_observations(
    config: RolloutConfig, simulator: Simulator, rollouts: list[EpisodeRollout]
) -> dict[EpisodeRollout, np.ndarray]:
    views = _render_views(config, simulator, rollouts)
    return {rollout: rollout.build_observation(view) for rollout, view in views.items()}


def _render_views(
    config: RolloutConfig, simulator: Simulator, rollouts: list[EpisodeRollout]
) -> dict[EpisodeRollout, np.ndarray]:
    """Render each rollout's last pose. A rollout whose frame cannot be rendered fails and is omitted."""
    # The instructions of one path visit the same poses, so each pose is rendered once.
    poses = list({rollout.poses[-1] for rollout in rollouts})
    try:
        views = dict(zip(poses, simulator.render_frames(poses), strict=True))
    except SimulatorError as error:
        if len(poses) > 1:  # Render each pose alone, to find the ones that fail.
            groups = ([rollout for rollout in rollouts if rollout.poses[-1] == pose] for pose in poses)
            return dict(collections.ChainMap(*(_render_views(config, simulator, group) for group in groups)))
        for rollout in rollouts:
            rollout.mark_failed(error)
        return {}
    if config.frames:
        encoded = {pose: encode_image(view, config.frames) for pose, view in views.items()}
        for rollout in rollouts:
            rollout.frames.append(encoded[rollout.poses[-1]])
    return {rollout: views[rollout.poses[-1]] for rollout in rollouts}
