"""The sentences of a sweep's table."""

from types import SimpleNamespace

import pytest

from pipelines.config.recipe import Recipe
from pipelines.sweep.table import build_sweep_table, compare_variants
from tests.pipelines.eval.scripted import EPISODES, roll_out_actions, score_rows, store_result


@pytest.mark.parametrize(
    ("actions_by_seed", "expected"),
    [
        ("SSS", "On val, new is significantly better than old in SR (by 100.00 points)"),
        ("SLL", "On val, new is better than old, but not significantly, in SR (by 33.33 points)"),
    ],
)
def test_sweep_verdict_is_significant_only_if_seeds_agree(simulator, tmp_path, actions_by_seed, expected):
    recipe = Recipe(stages={"eval": {"kind": "eval", "episodes": "val", "checkpoint": "checkpoint"}})
    goal = {"goals": (EPISODES[0].start[:3],)}
    contexts = {}
    for action in "SL":
        rollouts = [roll_out_actions(simulator, action, 1, id=str(index), **goal) for index in range(12)]
        output = SimpleNamespace(directory=store_result(tmp_path / action, score_rows(rollouts)))
        contexts[action] = SimpleNamespace(recipe=recipe, outputs={"eval": output})
    rows = compare_variants(
        {"old": [contexts["L"]] * 3, "new": [contexts[action] for action in actions_by_seed]}
    )
    (statement,) = build_sweep_table(rows).statements
    assert statement.startswith(expected)
