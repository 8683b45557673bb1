"""The built-in rewards, reward plugins, advantages and the stage's settings."""

import math
from dataclasses import replace

import pytest
from pydantic import ValidationError

from pipelines.rl.reward_terms import compute_advantages, load_reward_terms
from pipelines.rl.rewards import RolloutResult
from prospect.actions import Action
from prospect.errors import InputError
from tests.pipelines.rl.tiny_rl import build_stage, load_tasks

PLUGIN_SOURCE = """
from prospect.settings import Settings

def count_actions(result):
    return len(result.actions)

def return_nothing(result):
    pass

class ScaleSettings(Settings):
    scale: float = 1

class Scaled:
    settings_class = ScaleSettings

    def __init__(self, settings):
        self.scale = settings.scale

    def __call__(self, result):
        return self.scale * result.success

NOT_CALLABLE = 3
"""


@pytest.fixture(scope="module")
def result():
    """A path of 4 m that stops 1 m from a goal which was 2 m away."""
    return RolloutResult(
        episode=load_tasks()[0].episode,
        actions=[Action.FORWARD, Action.STOP],
        positions=[(0, 0, 0), (4, 0, 0)],
        reference=[(0, 0, 0), (4, 0, 3)],
        initial_distance=2,
        final_distance=1,
        is_stopped=True,
        success_distance=3,
    )


@pytest.fixture
def plugin_module(tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("prospect.plugins._loaded_modules", set())  # Later tests would upload the module.


def compute_values(rewards, result):
    return {
        term.name: term.compute_value(result)
        for term in load_reward_terms(build_stage(rewards=rewards).rewards)
    }


def test_builtin_rewards_match_values_computed_by_hand(result):
    rewards = dict.fromkeys(["success", "spl", "ndtw", "distance"], 1)
    expected = {"success": 1, "spl": 0.5, "ndtw": math.exp(-0.5), "distance": -1}
    assert compute_values(rewards, result) == pytest.approx(expected)
    failure = replace(result, is_stopped=False, final_distance=math.inf)
    assert compute_values(rewards, failure) == pytest.approx(
        expected | {"success": 0, "spl": 0, "distance": -10}
    )
    clipped = {"distance": {"weight": 1, "settings": {"min_distance": 2}}, "spl": 0}
    assert compute_values(clipped, result) == {"distance": -2}


def test_reward_plugins_by_import_path_receive_their_settings(result, plugin_module):
    rewards = {
        "length": {"weight": -0.1, "plugin": "my_rewards:count_actions"},
        "scaled": {"weight": 1, "plugin": "my_rewards:Scaled", "settings": {"scale": 7}},
    }
    assert compute_values(rewards, result) == {"length": 2, "scaled": 7}


@pytest.mark.parametrize(
    ("name", "message"),
    [("return_nothing", "must return a finite number"), ("NOT_CALLABLE", "must be a function")],
)
def test_invalid_reward_plugin_raises_input_error(result, plugin_module, name, message):
    with pytest.raises(InputError, match=message):
        compute_values({f"my_rewards:{name}": 1}, result)


def test_advantages_are_relative_to_the_group_and_absent_for_equal_rewards():
    assert compute_advantages([0, 0, 4, 4], standardize=True) == [-1, -1, 1, 1]
    assert compute_advantages([0, 0, 0, 4], standardize=False) == [-1, -1, -1, 3]
    assert compute_advantages([0.3, 0.1 + 0.2], standardize=True) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": {"sucess": 1}}, "success"),
        ({"rewards": {"success": 0}}, "other than 0"),
        ({"rewards": {"spl": {"weight": 1, "settings": {"scale": 2}}}}, "has no settings"),
        ({"rewards": {"distance": {"weight": 1, "settings": {"min_distance": 20}}}}, "less than"),
        ({"group_size": 1}, "greater than or equal to 2"),
        ({"minibatches": 4}, "exceeds groups=3"),
        ({"validation": {"trajectories": "held_out"}}, "validation.episodes"),
    ],
)
def test_stage_with_invalid_settings_is_rejected(settings, message):
    with pytest.raises(ValidationError, match=message):
        build_stage(**settings)
