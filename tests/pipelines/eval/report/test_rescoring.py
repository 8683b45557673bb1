"""Rescoring at another success distance, against scoring at that distance."""

import json
import math

import pytest

from navigation.geometry import translate_point
from pipelines.eval.report.rescoring import rescore_result
from pipelines.eval.storage import read_stored_result
from prospect.errors import InputError
from tests.pipelines.commands import run_in_process
from tests.pipelines.eval.scripted import (
    HOUSE,
    get_cli_error,
    get_cli_json,
    roll_out_actions,
    score_rows,
    store_result,
)
from tests.support import DATA

TURN_AROUND = "L" * 12
ROOF = (7.0, 2.8, 5.0)


def roll_out_cases(simulator, height=0.0):
    """Return rollouts that end in various ways near a goal 1 m ahead. `height` is that of the episode."""
    start = (4.0, height, 1.0, math.pi)
    reference = tuple(translate_point(start[:3], math.pi, metres) for metres in (0, 0.5, 1))
    fields = {"start": start, "goals": reference[-1:], "locations": reference}
    scripts = "FFFFS", "F" * 8 + "S", "S", f"FF{TURN_AROUND}FFFS", f"{TURN_AROUND}{'F' * 6}S", "FFFF"
    rollouts = [roll_out_actions(simulator, actions, 30, id=actions, **fields) for actions in scripts]
    for name, goals in ("unreachable", (ROOF,)), ("no goal", ()):
        rollouts.append(roll_out_actions(simulator, "FS", id=name, **fields | {"goals": goals}))
    return rollouts


def store_scores(directory, rollouts, conditions=None, **settings):
    return store_result(directory, score_rows(rollouts, **settings), **settings, **conditions or {})


def assert_same_episodes(actual, expected):
    for actual_episode, expected_episode in zip(actual["by_episode"], expected["by_episode"], strict=True):
        assert actual_episode == pytest.approx(expected_episode, abs=1e-12)


@pytest.mark.parametrize(
    ("stored_distance", "distance", "collisions_fail", "height"),
    [(3, 0.3, False, 0), (0.3, 1, False, 0), (0.3, 2.5, True, 0), (0.3, 2.5, False, 0.171)],
)
def test_rescoring_equals_scoring_at_that_distance(
    simulator, tmp_path, capsys, stored_distance, distance, collisions_fail, height
):
    rollouts = roll_out_cases(simulator, height)
    settings = {"collisions_fail": collisions_fail, "conditions": {"scoring_version": 2 if height else 1}}
    stored = store_scores(tmp_path / "stored", rollouts, success_distance=stored_distance, **settings)
    direct = store_scores(tmp_path / "direct", rollouts, success_distance=distance, **settings)
    actual = get_cli_json(capsys, "report", stored, "--table=episodes", f"--success-distance={distance}")
    expected = get_cli_json(capsys, "report", direct, "--table=episodes")
    assert_same_episodes(actual, expected)
    assert actual["success_distance"] == distance
    assert actual["ndtw"] != read_stored_result(stored).compute_metrics()["ndtw"]


@pytest.mark.parametrize("distance", ["0", "-1", "nan", "inf"])
def test_rescoring_with_invalid_distance_is_rejected(simulator, tmp_path, capsys, distance):
    store_scores(tmp_path, [roll_out_actions(simulator, "S")])
    assert "positive number of metres" in get_cli_error(
        capsys, "report", tmp_path, f"--success-distance={distance}"
    )


def test_rescoring_without_required_data_is_refused(simulator, tmp_path, capsys):
    external = DATA / "cases/results/trials.json"
    assert "an external result" in get_cli_error(capsys, "report", external, "--success-distance=1")

    rollouts = roll_out_cases(simulator)
    conditions = {"simulator": "habitat-sim 0.2.4", "scoring_version": 2}
    aligned = read_stored_result(store_scores(tmp_path / "aligned", rollouts, conditions, success_distance=1))
    assert rescore_result(aligned, 0.3).episodes[0].metrics["spl"] == 1
    with pytest.raises(InputError, match="SPL needs the heights"):
        rescore_result(aligned, 3)

    underflowed = read_stored_result(store_scores(tmp_path / "underflowed", rollouts, success_distance=1e-4))
    with pytest.raises(InputError, match="nDTW underflowed"):
        rescore_result(underflowed, 3)


@pytest.mark.integration
@pytest.mark.usefixtures("in_process_workers")
def test_rescored_policy_evaluation_equals_evaluation_at_that_distance(tmp_path, capsys):
    evaluation = {"kind": "eval", "policy": "random", "episodes": "house", "max_steps": 40}
    recipe = {
        "simulator": {"backend": "builtin"},
        "embodiment": {"camera": {"width": 40, "height": 30}},
        "data": {
            "house": {"episodes": str(DATA / "habitat/episodes.json.gz"), "scenes": str(HOUSE.parents[1])}
        },
        "stages": {
            "near": evaluation | {"success_distance": 1},
            "far": evaluation | {"success_distance": 6},
            "report": {"kind": "report", "success_distance": 6, "videos": 0},
        },
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    outputs = run_in_process("run", tmp_path / "recipe.yaml", out=tmp_path / "root")
    capsys.readouterr()
    expected = get_cli_json(capsys, "report", outputs["far"], "--table=episodes")
    actual = get_cli_json(capsys, "report", outputs["near"], "--table=episodes", "--success-distance=6")
    assert_same_episodes(actual, expected)
    assert get_cli_json(capsys, "report", outputs["near"])["sr"] < actual["sr"] < 1
    assert "far and near are equal in every metric" in (outputs["report"] / "tables.md").read_text()
    get_cli_json(
        capsys, "replay", outputs["near"], actual["by_episode"][0]["id"], "--out", tmp_path / "1.html"
    )
