"""`prospect eval` as users call it, on Ray."""

import gzip
import json
import os
import shutil

import pytest

from infra.storage.tables import read_table
from pipelines.eval.storage import TABLE_FILE
from tests.pipelines.commands import run_prospect
from tests.pipelines.eval.scripted import HOUSE, get_cli_json
from tests.support import DATA, load_json

SETTINGS = "simulator.backend=builtin", "resources={workers: 1, gpus: 0}", "simulators=1", "max_steps=8"
CRASH_HOOK = """import os, sys
if "navigation.simulators.builtin" in sys.orig_argv:
    sys.addaudithook(lambda event, a: event == "open" and {!r} in str(a[0]) and os.kill(os.getpid(), 9))
"""

pytestmark = pytest.mark.long


@pytest.fixture
def data_directory(tmp_path):
    """Five episodes, the last in a separate scene, in one file with goals and one without."""
    episodes = load_json(DATA / "habitat/episodes.json.gz")["episodes"][:5]
    for episode, scene in zip(episodes, "aaaab", strict=True):
        episode["scene_id"] = shutil.copy(HOUSE, tmp_path / f"{scene}.glb").name
    test_episodes = [
        {key: value for key, value in episode.items() if key not in ("goals", "reference_path")}
        for episode in episodes
    ]
    for name, content in ("val", episodes), ("test", test_episodes):
        (tmp_path / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps({"episodes": content}).encode()))
    return tmp_path


def test_eval_rerun_rolls_out_only_missing_episodes(checkpoint, data_directory, monkeypatch, capsys):
    command = (
        "eval",
        checkpoint,
        *SETTINGS,
        "--episodes",
        data_directory / "val.json.gz",
        "--scenes",
        data_directory,
        "--out",
    )
    reference = run_prospect(*command, data_directory / "reference")
    (data_directory / "site").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(data_directory / "site"), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run_while_crashing_on(scene):
        (data_directory / "site/sitecustomize.py").write_text(CRASH_HOOK.format(scene))
        return run_prospect(*command, data_directory / "run")

    failed = run_while_crashing_on("a.glb")
    assert failed.code == 1
    assert all(text in failed.stderr for text in ("more than 2%", "crashed during `load`"))

    partial = run_while_crashing_on("b.glb")
    metrics = partial.summary["evals"]["eval"]
    expected = read_table(reference.get_output("eval") / TABLE_FILE)
    assert (metrics["episodes"], metrics["missing"]) == (4, 1)
    assert metrics["ne"] == pytest.approx(expected["ne"].to_numpy()[:4].mean())
    assert "eval is incomplete: the simulator kept failing on episode" in partial.stderr
    assert get_cli_json(capsys, "report", data_directory / "run")["name"] == "eval (incomplete: 1 missing)"

    resumed = run_while_crashing_on("a.glb")
    assert resumed.summary["evals"] == reference.summary["evals"]
    assert read_table(resumed.get_output("eval") / TABLE_FILE) == expected


def test_eval_with_exports_and_two_datasets_reuses_results_and_reports_them(
    checkpoint, data_directory, capsys
):
    trained = shutil.copytree(checkpoint, data_directory / "train")
    benchmarks = [f"--episodes={data_directory}/{name}.json.gz" for name in ("val", "test")]
    command = (
        "eval",
        trained,
        "--exports",
        *benchmarks,
        "--scenes",
        data_directory,
        *SETTINGS,
        "--out",
        data_directory / "run",
    )
    assert list(run_prospect(*command).summary["evals"]["evals"]) == ["train on val", "train on test"]
    modification_times = {
        file: file.stat().st_mtime_ns for file in data_directory.glob(f"run/evals/each/*/{TABLE_FILE}")
    }

    export = shutil.copytree(checkpoint, trained / "exports/step-20")
    with (export / "prospect.json").open("a") as card_file:
        card_file.write("\n")  # Give the export a different checksum.
    actual = run_prospect(*command).summary["evals"]["evals"]
    assert list(actual) == [f"train{step} on {name}" for name in ("val", "test") for step in ("", "/step-20")]
    assert (actual["train on val"]["ne"] > 0, actual["train on test"]["ne"]) == (True, None)
    assert [file.stat().st_mtime_ns for file in modification_times] == list(modification_times.values())
    assert len(modification_times) == 2

    comparisons = get_cli_json(capsys, "report", data_directory / "run")["comparisons"]
    assert [(comparison["against"], comparison["comparable"]) for comparison in comparisons] == [
        ("train on val", True),
        ("train on val", False),
        ("train on test", True),
    ]
    submission = (
        "leaderboard",
        "r2r",
        data_directory / "run",
        "--name=train on test",
        "--out",
        data_directory / "test.json",
    )
    assert get_cli_json(capsys, *submission)["episodes"] == 5
