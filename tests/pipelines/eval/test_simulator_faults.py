"""Real simulator processes are killed or stopped, and the rows are compared with a fault-free run's."""

import functools
import os
import signal
from collections import Counter
from dataclasses import replace

import pytest

from infra.storage.tables import read_table, write_table
from navigation.expert import ExpertSettings
from navigation.simulators import Simulator, SimulatorSettings, restarting
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.dagger import trajectories
from pipelines.eval.scoring import score_rollouts
from pipelines.rollout.episode import RolloutConfig
from pipelines.rollout.worker import RolloutWorker, RolloutWorkerConfig
from prospect.errors import ProspectError
from tests.pipelines.eval.scripted import EMBODIMENT, EPISODES, HOUSE

TASKS = [EpisodeTask("reference", episode, HOUSE) for episode in EPISODES[:3]]
STAGE = Evaluate(kind="eval", episodes="", checkpoint="", simulators=1, max_steps=12)
EXPERT_CONFIG = RolloutConfig(500, ExpertSettings(), frames="png")

pytestmark = pytest.mark.integration


def build_worker_config(rollout_config, build_table, checkpoint=None, episode_count=3):
    return RolloutWorkerConfig(
        STAGE,
        rollout_config,
        SimulatorSettings(backend="builtin"),
        EMBODIMENT,
        checkpoint,
        build_table,
        episode_count,
    )


def build_recording_config(directory, episode_count=3):
    return build_worker_config(
        EXPERT_CONFIG,
        functools.partial(trajectories.store_trajectories, directory),
        episode_count=episode_count,
    )


def run_worker(config, tasks=TASKS, fault=lambda *_: None):
    """Return a worker's table for `tasks`, and its request counts by method.

    `fault(method, arguments)` returns a signal to send to the simulator just before that request, if any.
    """
    call_backend = Simulator._call_backend
    requests = Counter()

    def call_with_fault(simulator, method, *arguments):
        requests[method] += 1
        signal_number = fault(method, arguments)
        if signal_number:
            os.kill(simulator.process.pid, signal_number)
        if signal_number == signal.SIGSTOP:  # Under load, even a crash could exceed a short timeout.
            simulator._timeout = 0.2
        return call_backend(simulator, method, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulator, "_call_backend", call_with_fault)
        worker = RolloutWorker.start(config)
        try:
            return worker(tasks), requests
        finally:
            for simulator in worker.simulators:
                simulator.close()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run_worker(build_recording_config(tmp_path_factory.mktemp("reference")))


def test_worker_after_crash_and_hang_repeats_only_failed_requests(reference, tmp_path):
    signals = {
        "render_frames": iter([0, 0, signal.SIGKILL]),
        "apply_actions": iter([0] * 20 + [signal.SIGSTOP]),
    }
    table, requests = run_worker(
        build_recording_config(tmp_path), fault=lambda method, _: next(signals.get(method, iter([])), 0)
    )
    assert table == reference[0]
    assert requests - reference[1] == {"start": 2, "load": 2, "render_frames": 1, "apply_actions": 1}


def test_worker_with_persistent_render_crash_fails_and_lists_only_that_episode(reference, tmp_path):
    expected = reference[0].to_pylist()
    crashing_pose = tuple(expected[1]["poses"][8])
    table, requests = run_worker(
        build_recording_config(tmp_path),
        fault=lambda method, arguments: (
            method == "render_frames" and crashing_pose in arguments[0] and signal.SIGKILL
        ),
    )
    first, failed, last = table.to_pylist()
    assert [first, last] == expected[::2]
    assert (failed["outcome"], failed["usable"]) == ("simulator_failure", False)
    assert requests["apply_actions"] == first["turns"] + 2 + last["turns"]
    result = trajectories.finalize_trajectories(tmp_path, [table])
    ((dataset, episode, message),) = map(dict.values, result["simulator_failures"])
    assert (dataset, episode, result["usable"]) == (*TASKS[1].key, 2)
    assert "crashed during `render_frames`" in message
    assert f"kept failing on episode {episode}" in trajectories.format_trajectory_summary(result)


def test_evaluation_with_hanging_episode_leaves_it_unscored_and_others_unchanged(checkpoint):
    config = build_worker_config(
        RolloutConfig(12), functools.partial(score_rollouts, STAGE, 0.25), checkpoint
    )
    start = TASKS[0].episode.start
    table, _ = run_worker(
        config,
        fault=lambda method, arguments: (
            method == "apply_actions" and arguments[0] == start and signal.SIGSTOP
        ),
    )
    failed, *others = table.drop_columns("probabilities").to_pylist()
    assert others == run_worker(config)[0].drop_columns("probabilities").to_pylist()[1:]
    assert (failed["outcome"], failed["sr"], failed["ne"]) == ("simulator_failure", None, None)
    assert "did not respond" in failed["failure"]


def test_worker_with_corrupt_scene_fails_only_above_failure_limit(reference, tmp_path):
    corrupt_scene = tmp_path / "broken.glb"
    corrupt_scene.write_bytes(HOUSE.read_bytes()[:100])
    tasks = [replace(task, scene=corrupt_scene) for task in TASKS[:2]] + TASKS[2:]
    with pytest.raises(ProspectError, match=r"(?s)more than 2% of the episodes.*not a complete \.glb"):
        run_worker(build_recording_config(tmp_path), tasks)

    table, requests = run_worker(build_recording_config(tmp_path, episode_count=100), tasks)
    assert table["outcome"].to_pylist() == ["simulator_failure"] * 2 + ["stopped"]
    assert (table[2:], requests["load"]) == (reference[0][2:], 3)

    # If the shards together exceed the limit, those with failures are deleted for the next run to retry.
    write_table(tmp_path / SCRATCH_DIRECTORY / "bad.parquet", table[:2])
    write_table(tmp_path / SCRATCH_DIRECTORY / "good.parquet", table[2:])
    with pytest.raises(ProspectError, match="more than 2%"):
        trajectories.finalize_trajectories(tmp_path, [table])
    assert [read_table(path) for path in (tmp_path / SCRATCH_DIRECTORY).iterdir()] == [table[2:]]


def test_worker_with_consecutive_failures_aborts_large_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(restarting, "MAX_CONSECUTIVE_FAILURES", 2)
    with pytest.raises(ProspectError, match=r"2 requests in a row.*crashed during `render_frames`"):
        run_worker(
            build_recording_config(tmp_path, 10**6),
            fault=lambda method, _: method == "render_frames" and signal.SIGKILL,
        )
