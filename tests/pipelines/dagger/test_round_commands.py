"""Rounds of DAgger, through `plan` and `run`."""

import json
import shutil

import pytest

from pipelines.cli import main
from pipelines.core.outputs import MANIFEST_FILE, Output
from tests.pipelines.commands import read_result, run_in_process

SMOKE = (
    "smoke",
    "simulator.backend=builtin",
    "stages={stage1: null, shuffled: null, blind: null, report: null}",
)


@pytest.mark.integration
def test_plan_with_rounds_lists_every_round(tmp_path, capsys):
    assert main(["plan", *SMOKE, "stages.dagger.rounds=2", f"--out={tmp_path}", "--json"]) == 0
    stage_names = list(json.loads(capsys.readouterr().out)["stages"])
    assert stage_names[-5:] == ["train2", "dagger-round2", "cache2-round2", "train2-round2", "stage2"]


@pytest.mark.long
def test_run_with_higher_round_count_reuses_finished_rounds(root, tmp_path):
    root_copy = shutil.copytree(root, tmp_path / "root")
    two_rounds = run_in_process("run", *SMOKE, "stages.dagger.rounds=2", out=root_copy)
    finished_manifests = {path: path.stat().st_mtime_ns for path in root_copy.glob(f"*/*/{MANIFEST_FILE}")}
    outputs = run_in_process(
        "run", *SMOKE, "stages.dagger={rounds: 3, expert_share: [0, 0, 0.5]}", out=root_copy
    )

    manifests = {path: path.stat().st_mtime_ns for path in root_copy.glob(f"*/*/{MANIFEST_FILE}")}
    new_stages = {path.parents[1].name for path, _ in manifests.items() - finished_manifests.items()}
    assert new_stages == {"dagger-round3", "cache2-round3", "train2-round3", "stage2"}
    assert (root / outputs["train2"].relative_to(root_copy) / MANIFEST_FILE).is_file()
    parents = {name: Output.find_finished(directory).manifest.parent for name, directory in outputs.items()}
    assert parents["dagger-round3"] == parents["train2-round3"] == str(two_rounds["train2-round2"])
    assert parents["stage2"] == str(outputs["train2-round3"])
    window_counts = [
        read_result(outputs[f"train2{suffix}"])["windows"] for suffix in ("", "-round2", "-round3")
    ]
    assert window_counts[0] < window_counts[1] < window_counts[2]
    assert 0.3 < read_result(outputs["dagger-round3"])["expert_share"] < 0.8
