"""Stages on Ray with the workers that a GPU gets, compared with the lockstep workers of a CPU."""

import pytest
from mlflow import MlflowClient

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.tables import read_table
from infra.tracking.mlflow_store import get_local_tracking_uri
from pipelines.rollout import worker
from tests.pipelines.commands import run_in_process
from tests.support import DATA

OPTIONS = [
    f"--episodes={DATA / 'habitat/episodes.json.gz'}",
    f"--scenes={DATA / 'habitat/scenes'}",
    "simulator.backend=builtin",
    "resources.gpus=0",
    "max_steps=24",
]


def test_select_worker_type_with_gpu_is_overlapped():
    assert worker.select_worker_type(WorkerPoolSpec(8, 4, 1)) is worker.OverlappedRolloutWorker
    assert worker.select_worker_type(WorkerPoolSpec(8, 4, 0)) is worker.RolloutWorker


@pytest.mark.integration
@pytest.mark.parametrize(
    ("stage", "table_name"), [("eval", "results.parquet"), ("dagger", "trajectories.parquet")]
)
def test_overlapped_stage_equals_lockstep_and_logs_throughput(
    checkpoint, tmp_path, monkeypatch, stage, table_name
):
    arguments = [checkpoint] if stage == "eval" else ["--checkpoint", checkpoint, "budget=12"]
    command = [stage, *arguments, *OPTIONS]
    expected = run_in_process(*command, "resources.workers=1", out=tmp_path / "lockstep")[stage]
    monkeypatch.setattr(worker, "select_worker_type", lambda _: worker.OverlappedRolloutWorker)
    root = tmp_path / "overlap"
    actual = run_in_process(*command, "resources.workers=2", "simulators=2", "batch=6", out=root)[stage]
    assert read_table(actual / table_name) == read_table(expected / table_name)

    (run,) = MlflowClient(get_local_tracking_uri(root)).search_runs(["1"], f"attributes.run_name = '{stage}'")
    assert run.data.metrics["turns_per_second"] > 0
    assert 0 < run.data.metrics["agent_busy_fraction"] < 1
