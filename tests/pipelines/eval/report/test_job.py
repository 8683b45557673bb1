"""Whether the `report` stage reuses a report that other source code wrote."""

import json

import pytest

from pipelines.core.outputs import MANIFEST_FILE
from pipelines.eval.report import job
from tests.pipelines.commands import run_in_process
from tests.support import DATA, load_json

RESULT_FILE = DATA / "cases/results/trials.json"


@pytest.fixture
def run_report(tmp_path, monkeypatch, in_process_workers):
    """A function that runs the stage as if its source had `source_digest`, and returns its directory."""
    recipe_path = tmp_path / "recipe.yaml"

    def run_stage(source_digest, *options, results=RESULT_FILE, videos=0):
        stage = {"kind": "report", "results": [str(results)], "videos": videos}
        recipe_path.write_text(json.dumps({"simulator": {"backend": "builtin"}, "stages": {"report": stage}}))
        monkeypatch.setattr(job, "hash_source", lambda _patterns: source_digest)
        return run_in_process("run", recipe_path, *options, out=tmp_path / "root")["report"]

    return run_stage


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def test_report_with_stale_keep_reuses_report_of_other_source(run_report):
    old_directory = run_report("00000000")
    assert load_json(old_directory / MANIFEST_FILE)["made_from"]["code"] == "00000000"
    expected_times = read_modification_times(old_directory.parent)
    assert run_report("11111111", "--stale=keep") == old_directory
    assert read_modification_times(old_directory.parent) == expected_times


@pytest.mark.parametrize("options", [[], ["--stale=redo"]], ids=["default", "redo"])
def test_report_without_stale_keep_is_remade_after_source_change(run_report, options):
    old_directory = run_report("00000000")
    expected_times = read_modification_times(old_directory)
    new_directory = run_report("11111111", *options)
    assert new_directory != old_directory
    assert (new_directory / job.PAGE_FILE).is_file()
    assert read_modification_times(old_directory) == expected_times


@pytest.mark.integration
def test_report_with_stale_keep_prefers_current_source_then_newest(run_report):
    first_directory = run_report("00000000")
    second_directory = run_report("11111111")
    assert run_report("00000000", "--stale=keep") == first_directory
    assert run_report("22222222", "--stale=keep") == second_directory


@pytest.mark.parametrize(
    "changes", [{"results": DATA / "cases/results/per_worker"}, {"videos": 1}], ids=["results", "settings"]
)
@pytest.mark.integration
def test_report_with_stale_keep_is_remade_for_other_inputs(run_report, changes):
    old_directory = run_report("00000000")
    new_directory = run_report("11111111", "--stale=keep", **changes)
    assert new_directory != old_directory
    assert load_json(new_directory / MANIFEST_FILE)["made_from"]["code"] == "11111111"
