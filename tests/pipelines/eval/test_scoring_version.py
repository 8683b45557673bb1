"""Evaluations whose scores depend on the scoring version are not reused or compared across versions."""

import gzip
import json

import pytest

from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.eval.job import EvalJob, get_conditions
from tests.pipelines.eval.scripted import HOUSE, get_cli_json, roll_out_actions, score_rows, store_result
from tests.support import DATA, load_json


def build_conditions(checkpoint, directory, height):
    """Return the conditions of a built-in evaluation whose episode has its start and goal at `height`."""
    episode = load_json(DATA / "habitat/episodes.json.gz")["episodes"][0] | {"scene_id": HOUSE.name}
    episode["start_position"][1] = height
    episode["goals"][0]["position"][1] = height
    path = directory / f"{height}.json.gz"
    path.write_bytes(gzip.compress(json.dumps({"episodes": [episode]}).encode()))
    recipe = Recipe(
        simulator={"backend": "builtin"},
        data={"val": {"episodes": str(path), "scenes": str(HOUSE.parent)}},
        stages={"eval": {"kind": "eval", "episodes": "val", "checkpoint": str(checkpoint)}},
    )
    return get_conditions(EvalJob.from_stage(RunContext(recipe, directory), "eval", recipe.stages["eval"]))


def test_fingerprint_has_scoring_version_only_for_episodes_of_the_other_simulator(checkpoint, tmp_path):
    assert "scoring_version" not in build_conditions(checkpoint, tmp_path, 0.0)
    assert build_conditions(checkpoint, tmp_path, 0.09999998658895493)["scoring_version"] == 2


@pytest.mark.parametrize(
    ("new_conditions", "reason"),
    [
        ({"simulator": "habitat-sim 0.3.4"}, "simulator is habitat-sim 0.3.4, not habitat-sim 0.3.3"),
        ({"simulator": "habitat-sim 0.3.3", "scoring_version": 2}, "scoring_version is 2, not 1"),
    ],
)
def test_report_opens_old_result_and_marks_it_not_comparable(
    simulator, tmp_path, capsys, new_conditions, reason
):
    table = score_rows([roll_out_actions(simulator, "FS")])
    old = store_result(tmp_path / "old", table, simulator="habitat-sim 0.3.3")
    new = store_result(tmp_path / "new", table, **new_conditions)
    (comparison,) = get_cli_json(capsys, "report", old, new, "--out", tmp_path / "table.md")["comparisons"]
    assert (comparison["comparable"], comparison["reasons"]) == (False, [reason])
