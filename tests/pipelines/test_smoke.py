"""The complete pipeline, run through the `prospect` command."""

import ipaddress
import json
import subprocess
import sys

import pytest
import torch
from mlflow import MlflowClient

from infra.tracking.mlflow_store import get_local_tracking_uri
from pipelines.config.loader import load_recipe
from tests.model.released import write_cut3r
from tests.model.tiny import CUT3R
from tests.pipelines.commands import run_prospect
from tests.support import build_simulator_settings, download_smolvlm, get_public_path

STAGES = list(load_recipe("smoke").stages)


def test_smoke_summary_lists_every_stage_and_metric(smoke, root):
    summary = smoke.summary
    assert summary == json.loads((root / "summary.json").read_text())
    assert list(summary["seconds"]) == STAGES
    assert summary["checkpoint"] == summary["outputs"]["train2"]
    assert list(summary["evals"]) == ["stage1", "stage2", "shuffled", "blind"]
    for metrics in summary["evals"].values():
        assert list(metrics) == [
            "episodes",
            "simulator",
            "ne",
            "sr",
            "spl",
            "osr",
            "ndtw",
            "sdtw",
            "training_overlap",
        ]
        assert (metrics["episodes"], metrics["simulator"]) == (8, "builtin 1")
        assert 0 < metrics["ndtw"] < 1


def test_smoke_prints_only_stage_lines_and_notes_random_teachers(smoke):
    lines = smoke.stderr.splitlines()
    assert {line.split()[0] for line in lines} == {*STAGES, "Summary:", "Report:"}, smoke.stderr
    assert lines[-1] == f"Report: {smoke.get_output('report') / 'report.html'}"
    assert "random and frozen" in smoke.stderr


def test_report_lists_last_checkpoint_first(smoke):
    text = (smoke.get_output("report") / "tables.md").read_text()
    assert sorted(smoke.summary["evals"], key=text.index) == ["stage2", "shuffled", "blind", "stage1"]


def test_smoke_listens_on_loopback_and_disables_metadata_queries(smoke):
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in smoke.listeners]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    assert smoke.bootstrap_config_presence == {True}


def test_smoke_tracks_stages_as_children_of_single_mlflow_run(smoke, root):
    client = MlflowClient(get_local_tracking_uri(root))
    runs = {
        run.info.run_name: run
        for run in client.search_runs([client.get_experiment_by_name("prospect").experiment_id])
    }
    parent = runs.pop(root.name).info
    assert (root / "mlflow.db").stat().st_size
    assert parent.status == "FINISHED"
    assert {name: run.data.tags["mlflow.parentRunId"] for name, run in runs.items()} == dict.fromkeys(
        STAGES, parent.run_id
    )
    train = runs["train1"]
    assert train.data.params["learning_rate"] == str(load_recipe("smoke").stages["train1"].learning_rate)
    assert {"loss_nav", "loss_2d", "loss_3d", "recall_stop", "recall_left", "windows_per_second"} < set(
        train.data.metrics
    )
    for loss in "loss_nav", "loss_2d", "loss_3d":
        history = sorted(client.get_metric_history(train.info.run_id, loss), key=lambda point: point.step)
        assert history[-1].value < history[0].value
    assert runs["stage2"].data.metrics["ne"] == smoke.summary["evals"]["stage2"]["ne"]
    assert [file.path for file in client.list_artifacts(runs["report"].info.run_id)] == ["report.html"]


@pytest.mark.integration
def test_rerun_with_other_worker_count_recomputes_nothing(smoke, root):
    second_run = run_prospect(
        "run", "smoke", "simulator.backend=builtin", "resources.workers=1", "--out", root
    )
    assert second_run.summary == smoke.summary
    assert second_run.stderr.count(" kept ") == len(STAGES)


@pytest.mark.integration
def test_checkpoint_loads_without_deepspeed_or_ray(smoke):
    program = (
        "import sys, pathlib, numpy; sys.modules.update(deepspeed=None, ray=None, mlflow=None);"
        "from model.agent import Agent; agent = Agent.load(pathlib.Path(sys.argv[1]));"
        "print(len(agent.step([agent.start('go')], numpy.zeros((1, 48, 64, 3), 'uint8'))[0].chunk))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, smoke.summary["checkpoint"]])
    assert 1 <= int(output) <= 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "scenes"), [("builtin", "small_house"), ("habitat", "generated"), ("habitat", "small_house")]
)
def test_smoke_on_other_simulators_and_scenes(tmp_path, backend, scenes):
    settings = [f"simulator={build_simulator_settings(backend).model_dump_json()}"]
    if scenes == "small_house":
        stage = json.dumps(
            {"houses": 0, "scenes": [str(get_public_path("scenes/small_house/small_house.glb"))]}
        )
        settings += [f"stages.houses={stage}", f"stages.unseen={stage}"]
    summary = run_prospect("run", "smoke", *settings, "--out", tmp_path).summary
    assert list(summary["seconds"]) == STAGES
    assert all(
        metrics["simulator"].startswith(backend) and metrics["ne"] > 0
        for metrics in summary["evals"].values()
    )


@pytest.mark.long
def test_shortened_smol_recipe_on_real_smolvlm_reduces_loss(tmp_path):
    """CUT3R's real weights cannot be downloaded by name, so a tiny file in their format replaces them."""
    write_cut3r(tmp_path / "cut3r.pth")
    generation = {"houses": 1, "episodes_per_scene": 2}
    rollout = {"max_steps": 8, "simulators": 1}
    training = {"windows": 1, "vision_learning_rate": 0, "log_every": 1}
    stages = {
        "houses": generation,
        "unseen": generation,
        "dagger": rollout,
        "stage1": rollout,
        "stage2": rollout,
    }
    # Without AVX-512 or newer instructions, one step in bfloat16 takes about ten minutes.
    precision = "bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32"
    fields = {
        "model": {
            "precision": precision,
            "backbone": {"weights": download_smolvlm()},
            "spatial": CUT3R | {"weights": str(tmp_path / "cut3r.pth")},
        },
        "resources": {"gpus": 0},
        "stages": stages | {"train1": training | {"steps": 8}, "train2": training | {"steps": 2}},
    }
    overrides = (f"{key}={json.dumps(value)}" for key, value in fields.items())
    summary = run_prospect("run", "smol", *overrides, "--out", tmp_path).summary
    assert list(summary["seconds"]) == list(load_recipe("smol").stages)
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs(["1"], "attributes.run_name = 'train1'")
    losses = [
        point.value
        for point in sorted(client.get_metric_history(run.info.run_id, "loss"), key=lambda point: point.step)
    ]
    assert sum(losses[-2:]) < sum(losses[:2]) / 2
