"""`prospect report` on the result files of VLN-BERT and StreamVLN."""

import json
import math

import pytest

from navigation.episodes import read_episodes
from pipelines.eval.report.comparison import compare_results
from pipelines.eval.report.sources import attach_episodes, read_results
from tests.pipelines.eval.scripted import get_cli_error, get_cli_json
from tests.support import DATA, get_public_path, load_json

VLNBERT = "results/vlnbert_val_unseen_episodes.json"


def build_episode_line(episode_id, **fields):
    defaults = {"scene_id": "house", "success": 1.0, "spl": 0.5, "os": 1.0, "ne": 1.0, "steps": 60}
    return defaults | {"episode_id": episode_id, "episode_instruction": "Go. "} | fields


def build_summary_line(length):
    return {"sucs_all": 0.5, "spls_all": math.nan, "oss_all": 0.5, "ones_all": math.inf, "length": length}


def write_streamvln_result(directory, *lines):
    (directory / "result.json").write_text("\n".join(map(json.dumps, lines)))
    return directory / "result.json"


def test_report_of_vlnbert_matches_published_metrics(capsys):
    actual = get_cli_json(capsys, "report", get_public_path(VLNBERT))
    assert (actual["episodes"], actual["simulator"], actual["complete"]) == (1839, None, None)
    assert round(actual["ne"], 3) == 5.747
    percentages = [round(100 * actual[key], 2) for key in ("osr", "sr", "spl", "ndtw")]
    assert percentages == [52.96, 44.05, 38.88, 53.97]
    error = 1.96 * math.sqrt(actual["sr"] * (1 - actual["sr"]) / 1839)
    assert actual["intervals"]["sr"] == pytest.approx([actual["sr"] - error, actual["sr"] + error], abs=0.002)
    assert (actual["kinds"]["never stopped"], actual["by_horizon"]) == (23, {})


def test_report_with_episodes_adds_scenes_and_counts_missing(tmp_path, capsys):
    truncated_path = tmp_path / "stats.json"
    records = list(load_json(get_public_path(VLNBERT)).items())
    truncated_path.write_text(json.dumps(dict(records[9:])))
    actual = get_cli_json(
        capsys, "report", truncated_path, "--episodes", get_public_path("r2r/v1-2/val_unseen.json.gz")
    )
    assert (actual["name"], len(actual["by_scene"])) == ("stats (incomplete: 9 missing)", 11)


def test_compare_results_across_r2r_releases_is_not_comparable():
    results = read_results([str(get_public_path(VLNBERT))] * 2)
    assert compare_results(*results)["comparable"] is None
    for result, release in zip(results, ("v1-2", "v1-3"), strict=True):
        attach_episodes(result, read_episodes(get_public_path(f"r2r/{release}/val_unseen.json.gz")))
    actual = compare_results(*results)
    assert (actual["comparable"], actual["episodes"]) == (False, 0)
    assert actual["reasons"][0].endswith("share an id but have other starting poses")


def test_report_of_streamvln_excludes_summary_lines_and_infinite_values(tmp_path, capsys):
    unreachable = build_episode_line("2", success=0.0, os=0.0, spl=math.nan, ne=math.inf)
    actual = get_cli_json(
        capsys,
        "report",
        write_streamvln_result(
            tmp_path, build_episode_line(1), unreachable, build_summary_line(2), build_summary_line(2)
        ),
    )
    expected = {
        "episodes": 2,
        "unreachable": 1,
        "complete": True,
        "sr": 0.5,
        "spl": 0.25,
        "ne": 1,
        "ndtw": None,
    }
    assert actual.items() >= expected.items()
    assert list(actual["by_scene"]) == ["house"]


@pytest.mark.parametrize(
    ("lines", "name"),
    [
        ([build_episode_line(1), build_episode_line(2)], "result (incomplete)"),
        ([build_episode_line(1), build_summary_line(1), build_episode_line(2)], "result (incomplete)"),
        (
            [build_episode_line(1), build_episode_line(2), build_episode_line(2), build_summary_line(3)],
            "result (incomplete: 1 missing)",
        ),
    ],
)
def test_report_of_unfinished_streamvln_run_is_incomplete(tmp_path, capsys, lines, name):
    actual = get_cli_json(capsys, "report", write_streamvln_result(tmp_path, *lines))
    assert (actual["name"], actual["episodes"], actual["complete"]) == (name, 2, False)


def test_report_with_invalid_input_names_cause(tmp_path, capsys):
    assert "holds no results" in get_cli_error(capsys, "report", tmp_path)
    assert "does not exist" in get_cli_error(capsys, "report", tmp_path / "nothing")
    assert "no results for single episodes" in get_cli_error(
        capsys, "report", DATA / "habitat/episodes.json.gz"
    )
    file = write_streamvln_result(tmp_path, build_episode_line(1), build_episode_line(2, success="maybe"))
    assert f"Line 2 of {file}" in get_cli_error(capsys, "report", file)
    assert "would overwrite" in get_cli_error(capsys, "report", file, "--out", file)
    assert "must end in" in get_cli_error(capsys, "report", file, "--out", tmp_path / "t.pdf")
