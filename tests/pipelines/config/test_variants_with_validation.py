"""Variants that drop stages keep evaluations of `/best` valid."""

import pytest

from pipelines.config.recipe import Recipe
from pipelines.config.variants import apply_variants

VALIDATION = {"validation": {"trajectories": ["held_out"]}}


@pytest.mark.parametrize(("settings", "expected_checkpoint"), [({}, "train1"), (VALIDATION, "train1/best")])
def test_stage1_evaluates_best_checkpoint_only_if_first_training_validates(settings, expected_checkpoint):
    train = {"kind": "train", "trajectories": "demonstrations"}
    stages = {
        "train1": train | settings,
        "train2": train | VALIDATION | {"checkpoint": "train1"},
        "eval": {"kind": "eval", "episodes": "unseen", "checkpoint": "train2/best"},
    }
    assert apply_variants(Recipe(stages=stages), ["stage1"]).stages["eval"].checkpoint == expected_checkpoint
