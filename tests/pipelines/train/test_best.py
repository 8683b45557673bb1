"""Selection of the best step from the curves, and the files of both."""

import pytest

from pipelines.core.curves import CURVES_FILE, read_curves, write_history
from pipelines.train.best import (
    get_candidate_directory,
    promote_candidate,
    prune_candidates,
    select_best_step,
)
from prospect.errors import CorruptFileError

HISTORY = {
    5: {"loss": 0.1},
    10: {"validation/sr": 0.2, "validation/ne": 2.0, "validation/loss": 0.9, "validation/missing": 0},
    20: {"validation/sr": 0.5, "validation/ne": 3.0, "validation/loss": 0.8, "validation/missing": 0},
    30: {"validation/sr": 0.5, "validation/loss": 0.7, "validation/missing": 0},
    40: {"validation/sr": 0.9, "validation/ne": 1.0, "validation/loss": 0.6, "validation/missing": 1},
}


@pytest.mark.parametrize(
    ("metric", "expected_step", "expected_value"),
    [("sr", 30, 0.5), ("ne", 10, 2.0), ("loss", 40, 0.6), ("ndtw", 30, None)],
)
def test_select_best_step_follows_direction_ties_and_missing_episodes(metric, expected_step, expected_value):
    assert select_best_step(HISTORY, metric) == (expected_step, metric, expected_value)


def test_select_best_step_before_first_validation_is_none():
    assert select_best_step(HISTORY, "loss", last_step=9) is None


def test_prune_candidates_retains_best_of_each_resumable_step(tmp_path):
    for step in 10, 20, 30:
        get_candidate_directory(tmp_path, step).mkdir(parents=True)
        (get_candidate_directory(tmp_path, step) / "weights").write_text(str(step))
    prune_candidates(tmp_path, HISTORY, "sr", [0, 15, 40])
    assert [get_candidate_directory(tmp_path, step).exists() for step in (10, 20, 30)] == [True, False, True]
    for _ in range(2):  # The driver may be killed after the move.
        assert (promote_candidate(tmp_path, 30) / "weights").read_text() == "30"


@pytest.mark.parametrize("subdirectory", ["", "best", "exports/step-10"])
def test_read_curves_of_any_checkpoint_returns_its_training(tmp_path, subdirectory):
    assert read_curves(tmp_path / subdirectory) == {}
    write_history(tmp_path, HISTORY)
    assert read_curves(tmp_path / subdirectory)["validation/ne"] == [(10, 2.0), (20, 3.0), (40, 1.0)]


@pytest.mark.parametrize("line", ['{"step": 1, "lo', "[]", '{"loss": 1}', '{"step": 1, "loss": "low"}'])
def test_read_curves_with_invalid_line_names_file(tmp_path, line):
    (tmp_path / CURVES_FILE).write_text(line)
    with pytest.raises(CorruptFileError, match=CURVES_FILE):
        read_curves(tmp_path)
