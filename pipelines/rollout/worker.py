"""A rollout worker: one batched agent and a few simulators."""

import functools
import gc
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from infra.cluster.resources import WorkerPoolSpec
from infra.cluster.streaming import StreamingWorker, WorkerStoppedError
from infra.storage.files import download_cached
from infra.storage.lazy import chain_lazily, group_lazily, sort_lazily
from navigation.simulators import Simulator, SimulatorSettings
from navigation.simulators.restarting import RestartingSimulator
from pipelines.config.stages.rollout import Rollout
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.core.progress import Progress
from pipelines.core.sharding import StopCondition, map_shards
from pipelines.rollout.controllers import Controller
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from pipelines.rollout.loop import RolloutLoop
from pipelines.rollout.rows import build_row, limit_failures
from pipelines.rollout.usage import AgentUsage, summarize_usage
from prospect.embodiment import Embodiment
from prospect.settings import hash_json

if TYPE_CHECKING:
    from model.agent import Agent

SCENE_GROUP_SIZE = 128
"""The maximum number of consecutive episodes of one scene in the shuffled order."""
OVERLAPPED_SIMULATOR_COUNT = 4
"""The default simulator count with overlap. Long episodes keep earlier scenes loaded while the next loads."""
PREFETCH_FRACTION = 1 / 8
"""With less than this fraction of a shard queued, a worker requests its next shard and loads its scene."""
SOURCES = ("model/**/*.py", "navigation/*.py", "navigation/simulators/*.py", "pipelines/rollout/*.py")
"""The code that a policy's rollouts depend on."""


@dataclass(frozen=True)
class RolloutWorkerConfig:
    """The picklable settings from which every worker of a stage is started."""

    stage: Rollout
    rollout_config: RolloutConfig
    simulator: SimulatorSettings
    embodiment: Embodiment
    checkpoint: Path | None
    """The policy's checkpoint directory, or None if the expert or `build_controller` acts."""
    build_table: Callable[[Iterable[EpisodeRollout]], pa.Table]
    """Converts rollouts to a table with `dataset` and `episode_id` columns."""
    episode_count: int
    """The number of episodes in the stage. The limit on simulator failures is a fraction of it."""
    build_controller: Callable[[], Controller] | None = None
    """Builds the policy in a worker, in place of loading `checkpoint`."""
    max_episodes: int | None = None
    """A limit on each worker's episodes in progress, besides the stage's `batch`."""
    renders: bool = True
    """Whether the simulators need a renderer."""


class RolloutWorker:
    """Rolls out one shard at a time, in lockstep. Its rows are bit-for-bit repeatable."""

    OVERLAP = False

    simulators: list[Simulator]
    _loop: RolloutLoop

    def __init__(self, config: RolloutWorkerConfig, has_gpu: bool = False) -> None:
        self._config = config
        self._has_gpu = has_gpu
        self._id = uuid.uuid4().hex
        self._start_time = 0.0

    @classmethod
    def start(cls, config: RolloutWorkerConfig, has_gpu: bool = False) -> Self:
        """Return a worker whose simulators are running and whose agent is loaded."""
        worker = cls(config, has_gpu)
        worker._start_loop()
        return worker

    def __call__(self, shard: Sequence[EpisodeTask]) -> pa.Table:
        """Roll out the episodes of `shard`, and return their rows in the same order."""
        self._add_shard(shard)
        return self._build_table(shard, self._loop.run())

    def get_usage(self) -> AgentUsage:
        """Return the agent's turn count and busy time since the first shard."""
        loop = self._loop
        return AgentUsage(self._id, self._start_time, time.time(), loop.turn_count, loop.agent_seconds)

    def _start_loop(self) -> None:
        """Start the simulators on background threads while this thread loads the agent."""
        config = self._config
        stage = config.stage
        default_count = OVERLAPPED_SIMULATOR_COUNT if self.OVERLAP else 1
        with ThreadPoolExecutor() as executor:
            futures = [
                executor.submit(self._start_simulator) for _ in range(stage.simulators or default_count)
            ]
            agent = self._load_agent()
            self.simulators = [future.result() for future in futures]
        self._loop = RolloutLoop(
            self.simulators, agent, config.rollout_config, stage.batch, self.OVERLAP, config.max_episodes
        )

    def _start_simulator(self) -> Simulator:
        config = self._config
        return RestartingSimulator.start(
            config.simulator, config.embodiment, self._has_gpu, render=config.renders
        )

    def _load_agent(self) -> "Agent | Controller | None":
        if self._config.build_controller:
            return self._config.build_controller()
        if not self._config.checkpoint:
            return None
        from model.agent import Agent  # The expert alone needs no torch.

        return Agent.load(download_cached(self._config.checkpoint), "cuda" if self._has_gpu else "cpu")

    def _warm_up_agent(self) -> None:
        if self._loop.controller and self._has_gpu:
            self._loop.controller.warm_up(self._config.embodiment.camera, self._loop.capacity)

    def _add_shard(self, shard: Sequence[EpisodeTask]) -> None:
        """The first shard's scenes load while the agent warms up."""
        self._loop.add_tasks(shard)
        if not self._start_time:
            self._warm_up_agent()
            self._start_time = time.time()

    def _build_table(self, shard: Sequence[EpisodeTask], rollouts: Iterable[EpisodeRollout]) -> pa.Table:
        """Raises `ProspectError` if this shard alone exceeds the stage's limit of simulator failures."""

        def check_failures() -> Iterator[EpisodeRollout]:
            failures = []
            for rollout in rollouts:
                if rollout.failure:
                    failures.append(build_row(rollout))
                    limit_failures(failures, self._config.episode_count)
                yield rollout

        return order_rows(self._config.build_table(check_failures()), shard)


class OverlappedRolloutWorker(RolloutWorker, StreamingWorker[Sequence[EpisodeTask], pa.Table]):
    """Overlaps the simulators with the agent, and fills its batches from the next shard as episodes end.

    Each shard's rollouts are scored or stored on that shard's thread, never on the agent's.
    """

    OVERLAP = True

    def __init__(self, config: RolloutWorkerConfig, has_gpu: bool = False) -> None:
        super().__init__(config, has_gpu)
        self._queues: dict[tuple[str, str], queue.SimpleQueue[EpisodeRollout | None]] = {}
        """Maps each unfinished task's key to the queue of its shard. None in a queue aborts the shard."""
        self._prefetch_count = 0

    def submit_task(self, task: Sequence[EpisodeTask]) -> Callable[[], pa.Table]:
        """Queue the shard `task`. Returns a function that waits for its rollouts and returns their rows."""
        shard = task
        rollout_queue = queue.SimpleQueue[EpisodeRollout | None]()
        self._queues |= dict.fromkeys((episode.key for episode in shard), rollout_queue)
        self._prefetch_count = int(PREFETCH_FRACTION * len(shard))
        self._add_shard(shard)

        def receive_rollouts() -> Iterator[EpisodeRollout]:
            for _ in shard:
                rollout = rollout_queue.get()
                if rollout is None:
                    raise WorkerStoppedError
                yield rollout

        return lambda: self._build_table(shard, receive_rollouts())

    def step(self) -> bool:
        """Run one step of the loop, and pass ended rollouts to their shards. Returns False if idle."""
        if not self._queues:
            return False
        try:
            for rollout in self._loop.step():
                self._queues.pop(rollout.task.key).put(rollout)
        except BaseException:
            for rollout_queue in set(self._queues.values()):
                rollout_queue.put(None)
            raise
        return True

    def needs_task(self) -> bool:
        """Return whether so few episodes are queued that the worker should receive another shard."""
        return self._loop.needs_tasks(self._prefetch_count)

    def _start_loop(self) -> None:
        # pyarrow imports pandas for its first array, and the first collection scans every import. Either
        # would hold the GIL for up to a second while the agent runs.
        pa.array([0])
        gc.collect(1)
        super()._start_loop()


def select_worker_type(pool: WorkerPoolSpec) -> type[RolloutWorker]:
    """Return the overlapped worker type if `pool` has GPUs, and otherwise the lockstep type.

    Without a GPU the agent and the simulators share their cores, so overlap would gain nothing.
    """
    return OverlappedRolloutWorker if pool.gpus else RolloutWorker


def run_rollouts(
    config: RolloutWorkerConfig,
    tasks: Sequence[EpisodeTask],
    output_directory: Path,
    pool: WorkerPoolSpec,
    progress: Progress,
    stop_condition: StopCondition | None = None,
    worker_type: type[RolloutWorker] | None = None,
) -> Sequence[pa.Table]:
    """Roll out `tasks` on `pool`, and return their rows in order, as one table for each shard.

    Shards are stored in `output_directory`, so an interrupted call resumes. `stop_condition` is that of
    `map_shards`. The agents' throughput is logged to `progress`.
    """
    worker_type = worker_type or select_worker_type(pool)
    build_worker = functools.partial(worker_type.start, config, bool(pool.gpus))
    usages: list[AgentUsage] = []
    shards = map_shards(
        build_worker,
        tasks,
        output_directory,
        pool,
        progress,
        "episodes",
        stop_condition,
        worker_type.OVERLAP,
        usages.append,
    )
    metrics = summarize_usage(usages)
    if metrics:
        progress.log_metrics(metrics, 0)
    return shards


def sort_by_scene(tasks: Sequence[EpisodeTask]) -> Sequence[EpisodeTask]:
    """Return `tasks` grouped by scene, smallest scene first, so the final small shards span few scenes."""
    scenes = group_lazily(tasks, lambda task: task.episode.scene).values()
    return chain_lazily(
        [sort_lazily(scene, lambda task: task.episode.start) for scene in sorted(scenes, key=len)]
    )


def shuffle_tasks(tasks: Sequence[EpisodeTask], seed: int) -> Sequence[EpisodeTask]:
    """Return `tasks` in a random order that is determined by `seed`.

    Up to `SCENE_GROUP_SIZE` episodes of one scene stay together, and episodes with one start are adjacent.
    """
    scenes = group_lazily(tasks, lambda task: task.episode.scene).values()
    groups: list[Sequence[EpisodeTask]] = []
    for scene_tasks in scenes:
        shuffled = sort_lazily(scene_tasks, lambda task: (hash_json(seed, task.episode.start), task.key))
        for start in range(0, len(shuffled), SCENE_GROUP_SIZE):
            groups.append(shuffled[start : start + SCENE_GROUP_SIZE])
    return chain_lazily(sorted(groups, key=lambda group: hash_json(seed, group[0].key)))


def order_rows(table: pa.Table, tasks: Sequence[EpisodeTask]) -> pa.Table:
    """Return the rows of `table` in the order of `tasks`, matched by `dataset` and `episode_id`."""
    keys = zip(table["dataset"].to_pylist(), table["episode_id"].to_pylist(), strict=True)
    row_indices = {key: index for index, key in enumerate(keys)}
    return table.take([row_indices[task.key] for task in tasks])
