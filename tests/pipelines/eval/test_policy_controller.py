"""Policies in the rollout loop, on the built-in simulator and without Ray."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from model.tokens.chunks import Decision
from navigation.expert import ExpertSettings
from navigation.simulators import SimulatorError
from pipelines.config.loader import validate_recipe
from pipelines.config.stages.evaluation import EvalProtocolConfig
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.in_process import evaluate_agent
from pipelines.eval.policies.expert import ExpertPolicy
from pipelines.eval.policies.forward import ForwardPolicy
from pipelines.eval.policies.random import RandomPolicy, RandomSettings
from pipelines.eval.policy_controller import LOGITS_SHAPE, PolicyController, PolicyError
from prospect.errors import InputError
from tests.pipelines.eval.scripted import EMBODIMENT, EPISODES, HOUSE

TASKS = [EpisodeTask("set", episode, HOUSE) for episode in EPISODES[:3]]
LEFT_DECISION = Decision(np.tile(np.log([0.1, 0.1, 0.7, 0.1]), (LOGITS_SHAPE[0], 1)))


class CallbackPolicy:
    """Its `step` returns `get_outputs(states)`. A state is a list of the instruction and each frame."""

    def __init__(self, get_outputs):
        self.get_outputs = get_outputs
        self.finished_states = []

    def start(self, instruction):
        return [instruction]

    def step(self, states, frames):
        for state, frame in zip(states, frames, strict=True):
            state.append(frame)
        return self.get_outputs(states)

    def finish(self, state):
        self.finished_states.append(state)


def evaluate_policy(simulator, policy, tasks=TASKS, **settings):
    controller = PolicyController("mine", policy) if isinstance(policy, CallbackPolicy) else policy
    protocol = EvalProtocolConfig(**{"max_steps": 8} | settings)
    return evaluate_agent(controller, tasks, [simulator], EMBODIMENT, protocol)


def list_actions(result):
    return [episode.actions.tolist() for episode in result.episodes]


def test_expert_reaches_every_goal_without_rendering(simulator, monkeypatch):
    monkeypatch.setattr(simulator, "render_frames", None)
    result = evaluate_policy(simulator, ExpertPolicy(ExpertSettings(), 0), max_steps=200, success_distance=1)
    assert [episode.id for episode in result.episodes] == [task.episode.id for task in TASKS]
    assert result.compute_metrics()["sr"] == 1


def test_expert_simulator_error_fails_only_its_episode(simulator, monkeypatch):
    plan_actions = simulator.plan_actions

    def fail_at_first_start(pose, *arguments):
        if pose == TASKS[0].episode.start:
            raise SimulatorError("crashed")
        return plan_actions(pose, *arguments)

    monkeypatch.setattr(simulator, "plan_actions", fail_at_first_start)
    other_task = next(EpisodeTask("set", e, HOUSE) for e in EPISODES if e.start != TASKS[0].episode.start)
    result = evaluate_policy(simulator, ExpertPolicy(ExpertSettings(), 0), [TASKS[0], other_task])
    assert result.failures == [{"episode_id": TASKS[0].episode.id, "failure": "crashed"}]
    assert [episode.id for episode in result.episodes] == [other_task.episode.id]


def test_forward_moves_until_step_limit(simulator):
    assert list_actions(evaluate_policy(simulator, ForwardPolicy(None, 0), max_steps=6)) == [[1] * 6] * 3


def test_random_actions_depend_only_on_seed_and_episode(simulator):
    def sample_actions(seed, tasks=TASKS, **settings):
        policy = RandomPolicy(RandomSettings(stop_probability=0), seed)
        return list_actions(evaluate_policy(simulator, policy, tasks, **settings))

    actions = sample_actions(0)
    assert len(set(map(tuple, actions))) == 3
    assert sample_actions(0, [replace(task, dataset="other") for task in TASKS[1:]], batch=1) == actions[1:]
    assert sample_actions(1) != actions


def test_evaluate_agent_without_tasks_has_no_metrics(simulator):
    assert evaluate_policy(simulator, ForwardPolicy(None, 0), []).compute_metrics()["sr"] is None


def test_policy_receives_instruction_and_frame_after_each_chunk(simulator):
    policy = CallbackPolicy(lambda states: [[2] if len(state) == 2 else [1, 0, 1] for state in states])
    (episode,) = evaluate_policy(simulator, policy, TASKS[:1]).episodes
    ((instruction, *frames),) = policy.finished_states
    assert episode.actions.tolist() == [2, 1, 0]
    assert instruction == TASKS[0].episode.instruction
    assert np.array_equal(
        frames, simulator.render_frames([tuple(pose) for pose in episode.poses[:2].tolist()])
    )


@pytest.mark.parametrize(
    ("get_outputs", "probability_count"),
    [
        (lambda states: np.full((len(states), 4), 2), 0),
        (lambda states: [LEFT_DECISION] * len(states), 8),
        (lambda states: [LEFT_DECISION if len(state) > 2 else (2, 2, 2, 2) for state in states], 0),
    ],
    ids=["array", "decisions", "mixed"],
)
def test_probabilities_are_stored_only_if_every_turn_has_decision(simulator, get_outputs, probability_count):
    (episode,) = evaluate_policy(simulator, CallbackPolicy(get_outputs), TASKS[:1]).episodes
    assert episode.actions.tolist() == [2] * 8
    assert episode.probabilities[:, 2].tolist() == pytest.approx([0.7] * probability_count)


@pytest.mark.parametrize(
    "output",
    [[], [1] * 5, [4], [-1], [1.0], [True], "11", 1, None, Decision(np.full(LOGITS_SHAPE, np.nan))],
    ids=lambda output: repr(output)[:12],
)
def test_invalid_output_names_policy_and_episode(simulator, output):
    with pytest.raises(PolicyError, match=f"mine returned .* at turn 0 of episode {TASKS[0].episode.id}"):
        evaluate_policy(simulator, CallbackPolicy(lambda _: [output]), TASKS[:1])


@pytest.mark.parametrize(
    ("get_outputs", "message"),
    [
        (lambda _: [[1]], "for 3 states"),
        (lambda _: None, "returned None"),
        (lambda _: 1 / 0, "(?s)failed in `step`.*ZeroDivisionError"),
        (lambda _: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_failed_step_raises_policy_error_and_finishes_states(simulator, get_outputs, message):
    policy = CallbackPolicy(get_outputs)
    with pytest.raises(PolicyError, match=message):
        evaluate_policy(simulator, policy)
    assert len(policy.finished_states) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of"),
        ({"policy": "expert", "checkpoint": "path"}, "exactly one of"),
        ({"policy": "exprt"}, "Did you mean 'expert'"),
        ({"policy": "no_such_module:Policy"}, "cannot be imported"),
        ({"checkpoint": "path", "policy_settings": {"a": 1}}, "exactly one policy"),
        ({"policy": "forward", "policy_settings": {"a": 1}}, "has no settings"),
        ({"policy": "random", "policy_settings": {"stop_probability": 2}}, "stop_probability"),
        ({"policy": "http://127.0.0.1:1?token=secret"}, "PROSPECT_TOKEN"),
        ({"policy": "http://127.0.0.1:1", "policy_settings": {"token": "secret"}}, "token_file"),
        ({"kind": "evals"}, "at least one of"),
        (
            {"kind": "evals", "policies": ["expert", "random"], "policy_settings": {"a": 1}},
            "exactly one policy",
        ),
    ],
)
def test_invalid_policy_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message) as raised:
        validate_recipe({"stages": {"eval": {"kind": "eval", "episodes": "set"} | settings}}, "under test")
    assert "secret" not in str(raised.value)
