"""`prospect plan`'s checks of host memory and disk against this machine."""

import json
import shutil
import subprocess
import sys

import pytest

from infra.cluster.resources import Resources
from infra.storage.paths import resolve_path
from pipelines.cli import main
from pipelines.orchestration.hardware import DiskUsage, Machine, check_fit

PAPER_MODEL = ["model.backbone.weights=random", "model.spatial.weights=random"]


def test_check_fit_reports_insufficient_host_memory():
    requirements = {
        "small": (Resources(), 50e9, 100e9),
        "offloaded": (Resources(), 50e9, 160e9),
        "cpu": (Resources(workers=2, gpus=0), 60e9, 10e9),
    }
    shortfalls = check_fit(requirements, Machine(8, [80e9], 128e9))["shortfalls"]
    assert {name: reason.partition(" of host memory.")[0] for name, reason in shortfalls.items()} == {
        "offloaded": "About 160.0 GB do not fit 128.0 GB",
        "cpu": "About 130.0 GB do not fit 128.0 GB",
    }


def test_check_fit_accumulates_persistent_disk_usage_per_file_system(tmp_path):
    unit = shutil.disk_usage(tmp_path).free // 10
    disk_usage = {
        "cache": [DiskUsage(tmp_path / "latents", 4 * unit)],
        "remote": [DiskUsage(resolve_path("s3://bucket/latents"), 100 * unit)],
        "first": [DiskUsage(tmp_path / "runs/new", 2 * unit, 3 * unit)],
        "second": [DiskUsage(tmp_path / "runs/new", 2 * unit, 3 * unit)],
        "export": [DiskUsage(tmp_path / "runs/new", unit)],
    }
    requirements = dict.fromkeys(disk_usage, (Resources(), 0, 0))
    ((name, reason),) = check_fit(requirements, Machine(1, []), disk_usage)["shortfalls"].items()
    assert name == "second"
    assert f"but {tmp_path} has" in reason


@pytest.mark.integration
def test_estimates_do_not_import_transformers():
    """It would more than double the time that `prospect plan` takes."""
    program = "import sys, pipelines.orchestration.estimates; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.fixture
def plan_paper(lab, tmp_path, capsys):
    """Plans the paper's model on the miniature data directory."""

    def run_plan(*overrides):
        data_overrides = [text for text in lab[1] if not text.startswith(("model", "stages"))]
        arguments = ["paper", *data_overrides, *PAPER_MODEL, *overrides, f"--out={tmp_path}/out", "--json"]
        assert main(["plan", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return run_plan


@pytest.mark.integration
def test_plan_reports_host_memory_and_disk_at_paper_size(plan_paper):
    overrides = "zero=2", "offload_optimizer=true", "steps=1000000", "export_every=1"
    plan = plan_paper(*(f"stages.train2.{text}" for text in overrides))
    first = plan["stages"]["train1"]
    second = plan["stages"]["train2"]
    assert first["snapshot_bytes"] == pytest.approx(12 * 8.08e9, rel=0.01)
    assert first["checkpoint_bytes"] == pytest.approx(2 * 8.08e9, rel=0.01)
    assert first["disk_bytes"] == first["checkpoint_bytes"] + 3 * first["snapshot_bytes"]
    assert second["checkpoint_bytes"] == 1000000 * first["checkpoint_bytes"]
    assert 18 * 8.08e9 < second["host_bytes"] < 170e9
    assert "A new run writes about" in plan["hardware"]["shortfalls"]["train2"]


@pytest.mark.integration
def test_plan_with_longer_answer_estimates_more_gpu_memory(plan_paper, tmp_path):
    def estimate_gpu_bytes(answer):
        path = tmp_path / f"{len(answer)}.json"
        path.write_text(json.dumps([{"scene_id": "scene0011_00", "question": "Why?", "answers": [answer]}]))
        return plan_paper(f"stages.scanqa.annotations={path}")["stages"]["train2"]["gpu_bytes"]

    logit_bytes = 10_000 * 152064 * 4
    assert estimate_gpu_bytes("four" * 10_000) > estimate_gpu_bytes("No.") + logit_bytes
