"""The sentences that say which result is better."""

import pytest

from pipelines.cli import main
from pipelines.eval.report.definitions import METRIC_DEFINITIONS
from pipelines.eval.report.verdicts import add_verdicts, adjust_p_values, format_verdict
from tests.pipelines.eval.scripted import EPISODES, get_cli_json, roll_out_actions, score_rows, store_result


def build_differences(**means_and_p_values):
    """Return differences from each metric's (mean, p), with an interval that excludes 0."""
    differences = dict.fromkeys(METRIC_DEFINITIONS)
    for name, (mean, p_value) in means_and_p_values.items():
        differences[name] = {"mean": mean, "interval": sorted([mean / 2, mean * 2]), "p": p_value}
    return differences


def test_adjust_p_values_follows_holm_in_any_order():
    assert adjust_p_values([0.04, 0.005, 0.03, 0.01, 0.9]) == pytest.approx([0.09, 0.025, 0.09, 0.04, 0.9])
    assert adjust_p_values([0.6, 0.7]) == [1, 1]


@pytest.mark.parametrize(
    ("differences", "expected"),
    [
        ({"ne": (-1, 0.001)}, "new is significantly better than old in NE (by 1.00 m)."),
        ({"ne": (1, 0.001)}, "old is significantly better than new in NE (by 1.00 m)."),
        (
            {"sr": (0.1, 0.5), "spl": (0, 1)},
            "new is better than old, but not significantly, in SR (by 10.00 points); equal in SPL.",
        ),
        (
            {"sr": (0.1, 0.5), "ne": (1, 0.001)},
            "old is significantly better than new in NE (by 1.00 m); "
            "worse, but not significantly, in SR (by 10.00 points).",
        ),
        (
            {"sr": (0.1, 0.001), "spl": (-0.2, 0.001), "osr": (0.3, 0.001)},
            "new is significantly better than old in SR (by 10.00 points) and OSR (by 30.00 points); "
            "significantly worse in SPL (by 20.00 points).",
        ),
        ({"sr": (1e-17, 1)}, "new and old are equal in every metric, so no difference is significant."),
        ({}, "new and old have no scored episode in common."),
    ],
)
def test_format_verdict_names_winner_by_direction_of_metric(differences, expected):
    differences = build_differences(**differences)
    add_verdicts([differences])
    assert format_verdict("new", "old", differences) == expected


@pytest.mark.parametrize(("comparison_count", "expected"), [(1, True), (2, False)])
def test_add_verdicts_corrects_across_comparisons(comparison_count, expected):
    comparisons = [build_differences(sr=(0.1, 0.03)) for _ in range(comparison_count)]
    add_verdicts(comparisons)
    assert comparisons[0]["sr"]["significant"] is expected


def test_add_verdicts_with_interval_around_zero_is_not_significant():
    differences = build_differences(sr=(0.1, 0.001))
    differences["sr"]["interval"] = [-0.1, 0.3]
    add_verdicts([differences])
    assert not differences["sr"]["significant"]


def test_report_states_verdict_protocol_and_directions_in_every_format(simulator, tmp_path, capsys):
    goal = {"goals": (EPISODES[0].start[:3],)}
    directories = []
    for name, actions in ("good", "S"), ("bad", "L"):
        rollouts = [roll_out_actions(simulator, actions, 2, id=str(index), **goal) for index in range(12)]
        directories.append(store_result(tmp_path / name, score_rows(rollouts)))
    directories.append(store_result(tmp_path / "other", score_rows(rollouts), max_steps=2))
    files = [tmp_path / f"report.{suffix}" for suffix in ("md", "tex")]
    assert main(["report", *map(str, directories), *(f"--out={file}" for file in files)]) == 0
    terminal_text = capsys.readouterr().out
    for text in terminal_text, *(file.read_text() for file in files):
        assert "good is significantly better than bad in SR (by 100.00 points)" in text
        assert "other is not comparable with good" in text
        assert "good, bad: The success distance is 3 m, and the step limit is 500 actions." in text
    assert "final position to the goal. Lower is better." in terminal_text
    valid, invalid = get_cli_json(capsys, "report", *directories)["comparisons"]
    assert (valid["differences"]["sr"]["direction"], valid["differences"]["sr"]["significant"]) == (
        "worse",
        True,
    )
    assert "significant" not in invalid["differences"]["sr"]
