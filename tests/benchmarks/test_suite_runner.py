"""The parts of `make test-gpu` that need no GPU."""

import pytest
import torch

from benchmarks import gpu_suite
from benchmarks.common import build_model_config
from infra.tracking.tracker import Tracker
from pipelines.config.loader import load_recipe

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it would run the GPU suite")


def test_smoke_7b_recipe_has_paper_model_and_camera():
    smoke = load_recipe("smoke-7b")
    paper = load_recipe("paper")
    assert (
        smoke.model.get_fingerprint_fields()
        == paper.model.get_fingerprint_fields()
        == build_model_config("paper").get_fingerprint_fields()
    )
    assert smoke.embodiment.get_fingerprint_fields() == paper.embodiment.get_fingerprint_fields()


@without_gpu
@pytest.mark.parametrize(("steps", "message"), [([], "finds no GPU"), (["tern"], "no step 'tern'")])
def test_main_bad_request_exits_2_and_writes_nothing(tmp_path, monkeypatch, capsys, steps, message):
    monkeypatch.setattr("sys.argv", ["gpu_suite", *steps, f"--out={tmp_path}"])
    with pytest.raises(SystemExit, match="2"):
        gpu_suite.main()
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@without_gpu
@pytest.mark.integration
def test_run_step_tests_counts_skipped_tests(tmp_path):
    result = gpu_suite.run_step("tests", tmp_path)
    assert result["passed"]
    assert result["figures"]["tests"] == result["figures"]["skipped"] > 10
    assert [path.name for path in tmp_path.iterdir()] == ["tests.log"]


@without_gpu
@pytest.mark.integration
def test_run_step_failure_keeps_log(tmp_path):
    assert not gpu_suite.run_step("smoke-7b", tmp_path)["passed"]
    assert "GPUs each do not fit" in " ".join((tmp_path / "smoke-7b.log").read_text().split())


@pytest.mark.integration
def test_read_figures_smoke_7b_gives_each_stages_last_metrics(tmp_path):
    root = tmp_path / "smoke-7b"
    root.mkdir()
    with Tracker(root, pytest.fail) as tracker, tracker.track_stage("train", "a", {}, {}) as stage:
        stage.log_metrics({"loss": 2.0}, 1)
        stage.log_metrics({"loss": 1.0}, 2)
    assert gpu_suite.read_figures("smoke-7b", "", tmp_path) == {"train": {"loss": 1.0}}
