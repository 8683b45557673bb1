"""`prospect report` and `prospect inspect` on the result files of other projects."""

import json
import math
import random
import shutil

import pytest

from tests.pipelines.eval.scripted import get_cli_error, get_cli_json
from tests.support import DATA, load_json

CASES = DATA / "cases/results"
EXPECTED = {"episodes": 4, "sr": 0.5, "spl": 0.35, "osr": 0.75, "ne": 4.0, "complete": True}


@pytest.fixture
def cases(tmp_path):
    return shutil.copytree(CASES, tmp_path / "cases")


def assert_commands_report(capsys, path, expected):
    description = get_cli_json(capsys, "inspect", path)
    assert description["kind"] == "results"
    for entry in get_cli_json(capsys, "report", path), description:
        assert {key: entry[key] for key in expected} == pytest.approx(expected)


def assert_commands_reject(capsys, path, *fragments):
    message = get_cli_error(capsys, "report", path)
    assert get_cli_error(capsys, "inspect", path) == message
    for fragment in fragments:
        assert fragment in message


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_lines(path, lines):
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize(
    "name",
    [
        "per_episode",
        "per_episode/log",
        "per_worker",
        "separate_summary",
        "separate_summary/progress.json",
        "separate_summary/result.json",
    ],
)
def test_result_in_several_files_is_one_complete_result(capsys, name):
    assert_commands_report(capsys, CASES / name, EXPECTED)


def test_unknown_distance_is_counted_and_excluded_from_ne(capsys):
    expected = {"episodes": 4, "sr": 0.5, "ne": 7 / 3, "unknown_distance": 1}
    assert_commands_report(capsys, CASES / "timeout", expected)
    entry = get_cli_json(capsys, "report", CASES / "timeout")
    assert entry["unreachable"] == 0
    assert "unreachable" not in entry["kinds"]


def test_navila_bench_file_index_is_episode_id_minus_one(cases, capsys):
    directory = (cases / "timeout").rename(cases / "measurements")
    episodes = get_cli_json(capsys, "report", directory, "--table=episodes")["by_episode"]
    assert [episode["id"] for episode in episodes] == ["2", "3", "4", "5"]


def test_trials_are_averaged_for_each_episode(capsys):
    expected = {"episodes": 4, "sr": 0.75, "spl": 0.425, "osr": 0.875, "ne": 2.5, "complete": True}
    assert_commands_report(capsys, CASES / "trials.json", expected)
    assert get_cli_json(capsys, "report", CASES / "trials.json")["kinds"] == {
        "success": 2,
        "partial success": 2,
    }


def test_simplevln_integer_path_length_is_not_an_episode_count(tmp_path, capsys):
    *lines, summary = read_lines(CASES / "trials.json")
    path = write_lines(tmp_path / "result.json", [*lines, summary | {"length": 9}])
    assert_commands_report(capsys, path, {"episodes": 4, "complete": True})


def test_missing_trial_makes_result_incomplete(tmp_path, capsys):
    path = write_lines(tmp_path / "result.json", read_lines(CASES / "trials.json")[1:])
    assert_commands_report(capsys, path, {"episodes": 4, "complete": False})


def test_lines_with_another_trial_total_are_excluded(tmp_path, capsys):
    *lines, summary = read_lines(CASES / "trials.json")
    other_run = lines[0] | {"trial_total": 1, "success": 0.0, "spl": 0.0}
    path = write_lines(tmp_path / "result.json", [*lines, other_run, summary])
    assert_commands_report(capsys, path, {"sr": 0.75, "complete": True})


@pytest.mark.parametrize(
    ("deleted_name", "complete"),
    [
        ("per_worker/val_unseen_2-0.json", False),
        ("separate_summary/result.json", False),
        ("per_episode/log/stats_2.json", None),
    ],
)
def test_result_with_missing_file_is_not_complete(cases, capsys, deleted_name, complete):
    (cases / deleted_name).unlink()
    assert_commands_report(capsys, (cases / deleted_name).parent, {"complete": complete})


@pytest.mark.parametrize("name", ["per_worker/val_unseen_2-1.json", "per_episode/log/stats_1.json"])
def test_single_file_of_several_is_incomplete(capsys, name):
    assert_commands_report(capsys, CASES / name, {"complete": False})


@pytest.mark.parametrize("name", ["per_worker/val_unseen_2-1.json", "per_episode/log/stats_3.json"])
def test_empty_file_of_several_is_rejected(cases, capsys, name):
    (cases / name).write_text("")
    assert_commands_reject(capsys, (cases / name).parent, name, "truncated")


def test_summaries_appended_without_newline_are_read(cases, capsys):
    summary_path = cases / "separate_summary/result.json"
    summary = load_json(summary_path)
    summary_path.write_text(json.dumps(summary) + json.dumps(summary | {"length": 6}))
    assert get_cli_json(capsys, "report", summary_path.parent)["missing"] == 2


def test_worker_files_of_two_splits_are_two_results(cases, capsys):
    directory = cases / "per_worker"
    shutil.copy(directory / "val_unseen_2-0.json", directory / "val_seen_1-0.json")
    entries = get_cli_json(capsys, "report", directory)["results"]
    assert {entry["name"]: entry["episodes"] for entry in entries} == {"val_seen_1": 2, "val_unseen_2": 4}


def test_conflicting_duplicate_in_worker_files_is_rejected(cases, capsys):
    path = cases / "per_worker/val_unseen_2-1.json"
    records = load_json(path)
    path.write_text(json.dumps(records | {"1": records["2"]}))
    assert_commands_reject(capsys, path.parent, path.name, "repeats episode 1")


def test_episode_id_in_two_scenes_is_rejected(tmp_path, capsys):
    line = read_lines(CASES / "separate_summary/progress.json")[0]
    path = write_lines(tmp_path / "result.json", [line, line | {"scene_id": "other"}])
    assert_commands_reject(capsys, path, "episode id 1 for two scenes")


def test_spl_in_percent_is_rejected(capsys):
    assert_commands_reject(capsys, CASES / "percent.json", "percent.json", "1.spl", "80 is out of range")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("success", 100),
        ("os", -1),
        ("spl", -0.1),
        ("spl", math.inf),
        ("ndtw", 54),
        ("ne", -2),
        ("ne", -math.inf),
    ],
)
def test_out_of_range_value_is_rejected(tmp_path, capsys, key, value):
    lines = read_lines(CASES / "separate_summary/progress.json")
    lines[2][key] = value
    assert_commands_reject(
        capsys, write_lines(tmp_path / "result.json", lines), "Line 3", key, "out of range"
    )


def test_summary_without_episodes_is_rejected(cases, capsys):
    (cases / "separate_summary/progress.json").unlink()
    assert_commands_reject(capsys, cases / "separate_summary/result.json", "no results for single episodes")


def test_out_does_not_overwrite_file_of_result_directory(cases, capsys):
    path = cases / "separate_summary/result.json"
    assert "would overwrite" in get_cli_error(capsys, "report", path.parent, "--out", path)
    assert load_json(path)["length"] == 4


@pytest.mark.parametrize("option", ["--language=en", "--video=1"])
def test_option_without_effect_is_rejected(capsys, option):
    assert option.partition("=")[0] in get_cli_error(capsys, "report", CASES / "trials.json", option)


def test_intervals_and_p_values_do_not_depend_on_row_order(tmp_path, capsys):
    rng = random.Random(0)
    results = {
        name: [
            (
                str(index),
                {"success": rng.randrange(2), "spl": rng.random(), "distance_to_goal": 9 * rng.random()},
            )
            for index in range(40)
        ]
        for name in ("baseline.json", "candidate.json")
    }
    summaries = []
    for _ in range(2):
        for name, rows in results.items():
            (tmp_path / name).write_text(json.dumps(dict(rng.sample(rows, len(rows)))))
        summaries.append(get_cli_json(capsys, "report", *(tmp_path / name for name in results)))
    assert summaries[0] == summaries[1]
    low, high = summaries[0]["results"][0]["intervals"]["spl"]
    assert low < summaries[0]["results"][0]["spl"] < high


def test_inspect_names_discrete_r2r(capsys):
    message = get_cli_error(capsys, "inspect", DATA / "cases/scenes/discrete_r2r.json")
    assert "discrete R2R" in message
    assert "VLN-CE" in message
