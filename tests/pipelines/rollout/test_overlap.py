"""The overlapped rollout loop gives the rows of the lockstep loop, and keeps the agent's batches full."""

import contextlib
import functools
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pytest

from infra.cluster.streaming import TaskExecutor
from navigation.episodes import read_episodes
from navigation.expert import ExpertSettings
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.core.sharding import MIN_TAPERED_ITEMS, SHARD_ITEMS, _divide_items
from pipelines.dagger import trajectories
from pipelines.rollout.episode import RolloutConfig
from pipelines.rollout.loop import RolloutLoop, roll_out
from pipelines.rollout.simulator_pool import SimulatorPool
from pipelines.rollout.usage import AgentUsage, summarize_usage
from pipelines.rollout.worker import (
    OverlappedRolloutWorker,
    RolloutWorker,
    RolloutWorkerConfig,
    sort_by_scene,
)
from prospect.embodiment import Camera, Embodiment
from prospect.errors import ProspectError
from tests.model.tiny import TinyModel
from tests.support import DATA

HOUSE = DATA / "habitat/scenes/house/house.glb"
EPISODES = read_episodes(DATA / "habitat/episodes.json.gz")
EMBODIMENT = Embodiment(camera=Camera(width=40, height=30))
BUILTIN = SimulatorSettings(backend="builtin")
DAGGER_CONFIG = RolloutConfig(100, ExpertSettings(), expert_share=0.8, frames="png")
TIMEOUT_SECONDS = 120


class ObservedAgent:
    """The real agent, with a record of its batch sizes, live streams and calling threads."""

    def __init__(self, before_step=lambda: None):
        self._agent = TinyModel().build_agent()
        self._before_step = before_step
        self.batch_sizes = []
        self.threads = set()
        self.streams = weakref.WeakSet()
        self.max_stream_count = 0

    def start(self, instruction):
        stream = self._agent.start(instruction)
        self.streams.add(stream)
        self.max_stream_count = max(self.max_stream_count, len(self.streams))
        self.threads.add(threading.current_thread())
        return stream

    def step(self, streams, frames):
        self._before_step()
        self.batch_sizes.append(len(streams))
        self.threads.add(threading.current_thread())
        return self._agent.step(streams, frames)


@pytest.fixture(scope="module")
def simulators():
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Simulator.start(BUILTIN, EMBODIMENT)) for _ in range(2)]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    return [shutil.copy(HOUSE, directory / f"{index}.glb") for index in range(3)]


def make_tasks(scenes, episodes_per_scene):
    return [
        EpisodeTask("reference", replace(episode, id=f"{scene.stem}-{episode.id}", scene=scene.name), scene)
        for scene in scenes
        for episode in EPISODES[:episodes_per_scene]
    ]


def get_trajectories(rollouts):
    return {
        rollout.task.key: (rollout.outcome, rollout.poses, rollout.labels, rollout.frames)
        for rollout in rollouts
    }


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(RolloutConfig(24), id="eval"),
        pytest.param(DAGGER_CONFIG, id="dagger", marks=pytest.mark.integration),
    ],
)
def test_overlap_with_more_scenes_than_simulators_equals_lockstep(simulators, scenes, config):
    tasks = make_tasks(scenes, 3)
    agent = ObservedAgent()
    expected = get_trajectories(roll_out(tasks, simulators[:1], TinyModel().build_agent(), config, batch=1))
    assert get_trajectories(roll_out(tasks, simulators, agent, config, batch=4, overlap=True)) == expected
    assert len(expected) == len(tasks)
    assert agent.threads == {threading.current_thread()}
    assert agent.max_stream_count <= 4


def test_overlap_renders_during_agent_step(simulators, monkeypatch):
    """The first step and the second render each wait for the other to begin."""
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    render = Simulator.render_frames
    counts = {"render": 0}

    def render_during_step(simulator, poses):
        counts["render"] += 1
        if counts["render"] == 2:
            counts["agent_steps"] = len(agent.batch_sizes)
            barrier.wait()
        return render(simulator, poses)

    agent = ObservedAgent(lambda: len(agent.batch_sizes) == 1 and barrier.wait())
    monkeypatch.setattr(Simulator, "render_frames", render_during_step)
    list(roll_out(make_tasks([HOUSE], 4), simulators[:1], agent, DAGGER_CONFIG, batch=4, overlap=True))
    assert (counts["agent_steps"], barrier.broken) == (1, False)


@pytest.mark.integration
def test_overlap_replaces_ended_episodes_and_drops_their_streams(simulators):
    agent = ObservedAgent()
    with contextlib.closing(RolloutLoop(simulators[:1], agent, DAGGER_CONFIG, batch=6, overlap=True)) as loop:
        loop.add_tasks(make_tasks([HOUSE], 12))
        while len(loop) >= loop.capacity:
            loop.step()
        assert set(agent.batch_sizes) == {3}
        turn_counts = [len(rollout.executed) for rollout in loop.run()]
        assert len(set(turn_counts)) > 1
        assert (agent.max_stream_count, len(agent.streams)) == (6, 0)
        assert loop.turn_count == sum(agent.batch_sizes)


def test_overlap_continues_while_scene_loads(simulators, scenes, monkeypatch):
    first_scene_done = threading.Event()
    load = Simulator.load

    def load_after_first_scene(simulator, scene):
        assert scene == scenes[0] or first_scene_done.wait(TIMEOUT_SECONDS)
        load(simulator, scene)

    monkeypatch.setattr(Simulator, "load", load_after_first_scene)
    ended_scenes = []
    for rollout in roll_out(
        make_tasks(scenes[:2], 2), simulators, TinyModel().build_agent(), RolloutConfig(8), 4, overlap=True
    ):
        ended_scenes.append(rollout.task.scene)
        if len(ended_scenes) == 2:
            first_scene_done.set()
    assert ended_scenes == [scenes[0]] * 2 + [scenes[1]] * 2


def test_lockstep_logits_are_identical_whichever_scene_loads_first(simulators, scenes, monkeypatch):
    load = Simulator.load
    logits = []

    def load_in_order(first_scene, is_loaded, simulator, scene):
        assert scene == first_scene or is_loaded.wait(TIMEOUT_SECONDS)
        load(simulator, scene)
        is_loaded.set()

    for first_scene in scenes[:2]:
        load_scene = functools.partial(load_in_order, first_scene, threading.Event())
        monkeypatch.setattr(Simulator, "load", lambda *arguments, load=load_scene: load(*arguments))
        agent = ObservedAgent()
        rollouts = roll_out(make_tasks(scenes[:2], 3), simulators, agent, RolloutConfig(8), batch=2)
        logits.append(
            [(rollout.task.key, [turn.tobytes() for turn in rollout.logits]) for rollout in rollouts]
        )
        assert agent.batch_sizes[0] == 4
    assert logits[0] == logits[1]


@pytest.mark.integration
def test_simulator_pool_replicates_scene_until_another_scene_needs_simulator(simulators, scenes):
    tasks = make_tasks(scenes[:1], 10)
    expected = get_trajectories(roll_out(tasks, simulators[:1], None, DAGGER_CONFIG, batch=10))
    rollouts = list(roll_out(tasks, simulators, None, DAGGER_CONFIG, batch=10, overlap=True))
    assert get_trajectories(rollouts) == expected

    with contextlib.closing(SimulatorPool(simulators, replicate=True)) as pool:
        assert pool.assign_scenes({scenes[0]: 10}) == scenes[:1]
        for thread in pool._threads:
            thread.loading.result()
        batch_sizes = pool.map_rollouts(lambda simulator, batch: (simulator, len(batch)), rollouts)
        assert dict(batch_sizes) == dict.fromkeys(simulators, 5)
        assert pool.assign_scenes(dict.fromkeys(scenes, 10)) == scenes[:2]
        assert pool.map_rollouts(lambda _, batch: len(batch), rollouts) == [10]


@contextlib.contextmanager
def start_worker(worker_type, output_directory, episode_count=100):
    stage = Evaluate(kind="eval", episodes="", checkpoint="", simulators=2, batch=4)
    build_table = functools.partial(trajectories.store_trajectories, output_directory)
    worker = worker_type.start(
        RolloutWorkerConfig(stage, DAGGER_CONFIG, BUILTIN, EMBODIMENT, None, build_table, episode_count)
    )
    try:
        yield worker
    finally:
        for simulator in worker.simulators:
            simulator.close()


def run_shards(worker, shards):
    """Submit shards as Ray Data does. Returns their tables, and the peak number of shards in progress."""
    in_progress_counts = [1]
    if isinstance(worker, OverlappedRolloutWorker):
        step = worker.step

        def count_and_step():
            in_progress_counts.append(len(set(worker._queues.values())))
            return step()

        worker.step = count_and_step
    with ThreadPoolExecutor(len(shards)) as executor:
        tables = list(executor.map(TaskExecutor(lambda: worker).run_task, shards))
    return tables, max(in_progress_counts)


@pytest.mark.integration
def test_overlapped_worker_with_concurrent_shards_gives_lockstep_rows(scenes, tmp_path):
    tasks = make_tasks(scenes, 3)
    shards = [tasks[:5], tasks[5:7], tasks[7:]]
    with start_worker(RolloutWorker, tmp_path) as worker:
        expected_tables, lockstep_in_progress = run_shards(worker, shards)
    with start_worker(OverlappedRolloutWorker, tmp_path) as worker:
        tables, max_in_progress = run_shards(worker, shards)
    assert tables == expected_tables
    assert lockstep_in_progress == 1 < max_in_progress


@pytest.mark.integration
def test_overlapped_worker_with_corrupt_scene_fails_only_its_episodes(tmp_path):
    corrupt_scene = tmp_path / "corrupt.glb"
    corrupt_scene.write_bytes(HOUSE.read_bytes()[:100])
    tasks = make_tasks([corrupt_scene, HOUSE], 2)
    with start_worker(OverlappedRolloutWorker, tmp_path) as worker:
        table = pa.concat_tables(run_shards(worker, [tasks[:3], tasks[3:]])[0])
    assert table["outcome"].to_pylist() == ["simulator_failure"] * 2 + ["stopped"] * 2
    with (
        start_worker(OverlappedRolloutWorker, tmp_path, len(tasks)) as worker,
        pytest.raises(ProspectError, match="more than 2% of the episodes"),
    ):
        run_shards(worker, [tasks])


def test_tapered_shards_shrink_and_keep_stored_shards_on_other_worker_count():
    # There are enough tasks for the first shards to reach `SHARD_ITEMS`.
    tasks = [EpisodeTask("reference", replace(EPISODES[0], id=str(index)), HOUSE) for index in range(12_000)]
    shards = _divide_items(tasks, 8, True, [])
    sizes = [len(shard) for shard in shards.values()]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-2]) == (SHARD_ITEMS, MIN_TAPERED_ITEMS)
    stored = list(shards)[::3]
    resumed = _divide_items(tasks, 3, True, stored)
    assert set(stored) < set(resumed)
    assert [task for shard in resumed.values() for task in shard] == tasks


def test_sort_by_scene_puts_largest_scene_last(scenes):
    tasks = make_tasks(scenes[:1], 3) + make_tasks(scenes[1:2], 1) + make_tasks(scenes[2:], 2)
    assert [task.scene.stem for task in sort_by_scene(tasks[::2] + tasks[1::2])] == list("122000")


def test_summarize_usage_counts_idle_time_of_worker_that_finished_early():
    usages = [AgentUsage("a", 0, 10, 90, 9), AgentUsage("b", 2, 6, 30, 3), AgentUsage("a", 0, 5, 40, 4)]
    expected = {"rollout_seconds": 10, "turns_per_second": 12, "agent_busy_fraction": 12 / 18}
    assert summarize_usage(usages) == expected
    assert summarize_usage([AgentUsage("expert", 0, 10, 0, 0)]) == {}
