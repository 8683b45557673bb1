"""Which chunk a rollout executes and what it records, on the built-in simulator."""

import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest

from infra.storage.sequences import SequenceStore
from navigation.episodes import read_episodes
from navigation.expert import ExpertSettings
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.dagger import trajectories
from pipelines.data.frames import decode_frames
from pipelines.eval.protocol import swap_instructions
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from pipelines.rollout.loop import roll_out
from pipelines.rollout.worker import shuffle_tasks
from prospect.embodiment import Camera, Embodiment
from tests.model.tiny import TinyModel
from tests.support import DATA, FORWARD, LEFT, RIGHT, STOP

HOUSE = DATA / "habitat/scenes/house/house.glb"
TASKS = [
    EpisodeTask("reference", episode, HOUSE) for episode in read_episodes(DATA / "habitat/episodes.json.gz")
]
EXPERT_CONFIG = RolloutConfig(500, ExpertSettings(), frames="png")


@pytest.fixture(scope="module")
def simulator():
    with Simulator.start(
        SimulatorSettings(backend="builtin"), Embodiment(camera=Camera(width=40, height=30))
    ) as simulator:
        simulator.load(HOUSE)
        yield simulator


def replace_episode(task, **fields):
    return replace(task, episode=replace(task.episode, **fields))


def run_constant_policy(simulator, proposal, task=TASKS[0], **overrides):
    rollout = EpisodeRollout(task, simulator, replace(EXPERT_CONFIG, **overrides))
    while not rollout.outcome:
        rollout.advance(proposal)
    return rollout


def test_demonstration_has_one_stop_and_frame_after_it(simulator):
    for rollout in roll_out(TASKS, [simulator], None, EXPERT_CONFIG, batch=7):
        actions = [action for chunk in rollout.executed for action in chunk]
        assert rollout.executed == rollout.labels
        assert (rollout.outcome, actions.index(STOP)) == ("stopped", len(actions) - 1)
        assert math.dist(rollout.poses[-1][:3:2], rollout.task.episode.goals[0][::2]) < 0.25
        assert np.array_equal(
            decode_frames(rollout.frames), simulator.render_frames([*rollout.poses[:-1:4], rollout.poses[-1]])
        )


def test_demonstrations_match_digest_of_algorithm_version(simulator):
    """If this fails after a deliberate change, increment `trajectories.VERSION` and update the digest."""
    actions = [bytes(sum(run_constant_policy(simulator, None, task).executed, ())) for task in TASKS]
    digest = hashlib.sha256(b"".join(actions)).hexdigest()[:12]
    assert (simulator.name, trajectories.VERSION, digest) == ("builtin 1", 1, "516c0870f63a")


def test_dagger_labels_are_planned_from_policy_pose(simulator):
    policy_chunk = (FORWARD, LEFT, LEFT, FORWARD)
    direct_task = replace_episode(TASKS[0], reference_path=())
    rollout = run_constant_policy(simulator, policy_chunk, direct_task, max_steps=40)
    assert (rollout.outcome, rollout.executed, rollout.expert_turns) == ("step_limit", [policy_chunk] * 10, 0)
    for pose, label in zip(rollout.poses[::4], rollout.labels, strict=False):
        assert (
            label == run_constant_policy(simulator, None, replace_episode(direct_task, start=pose)).labels[0]
        )
    assert len(set(rollout.labels)) > 1


def test_dagger_early_stop_is_relabelled_and_episode_continues(simulator):
    assert (
        run_constant_policy(simulator, (RIGHT, STOP)).executed
        == run_constant_policy(simulator, None).executed
    )


def test_dagger_episode_ends_when_expert_stops(simulator):
    task_at_goal = replace_episode(TASKS[0], goals=(TASKS[0].episode.start[:3],), reference_path=())
    rollout = run_constant_policy(simulator, (FORWARD,) * 4, task_at_goal)
    assert (rollout.outcome, rollout.executed, rollout.labels) == ("stopped", [(STOP,)], [(STOP,)])


def test_dagger_expert_fraction_is_constant_or_increases(simulator):
    turn_chunk = (LEFT,) * 4

    def measure_expert_fractions(**overrides):
        rollouts = [
            EpisodeRollout(task, simulator, replace(EXPERT_CONFIG, seed=seed, **overrides))
            for task in TASKS
            for seed in range(8)
        ]
        fractions = []
        for _ in range(5):
            previous_count = sum(rollout.expert_turns for rollout in rollouts)
            for rollout in rollouts:
                rollout.advance(turn_chunk)
            fractions.append(
                (sum(rollout.expert_turns for rollout in rollouts) - previous_count) / len(rollouts)
            )
        return fractions

    assert (
        measure_expert_fractions(expert_share=0.3)
        == measure_expert_fractions(expert_share=0.3)
        == pytest.approx([0.3] * 5, abs=0.12)
    )
    assert measure_expert_fractions(expert_share_growth=0.25) == pytest.approx(
        [0, 0.25, 0.5, 0.75, 1], abs=0.12
    )


def test_store_trajectories_marks_expert_failures_unusable(simulator, tmp_path):
    tasks = [replace_episode(TASKS[0], goals=((7.0, 2.8, 5.0),)), TASKS[1]]
    rollouts = [*roll_out(tasks, [simulator], None, EXPERT_CONFIG, 1)]
    rollouts += roll_out(TASKS[2:3], [simulator], None, replace(EXPERT_CONFIG, max_steps=6), 1)
    rows = trajectories.store_trajectories(tmp_path, rollouts).to_pylist()
    assert [(row["outcome"], row["usable"]) for row in rows] == [
        ("planner_failure", False),
        ("stopped", True),
        ("step_limit", False),
    ]
    assert rows[0]["turns"] > 0
    assert all(STOP not in chunk for chunk in rows[0]["expert"] + rows[0]["executed"])


def test_store_trajectories_deduplicates_frames_of_one_path(simulator, tmp_path):
    tasks = [replace_episode(TASKS[0], id=str(i), instruction=f"wording {i}") for i in range(3)] + [TASKS[1]]
    table = trajectories.store_trajectories(tmp_path, roll_out(tasks, [simulator], None, EXPERT_CONFIG, 2))
    assert (len(table), len(SequenceStore(tmp_path / "frames").index)) == (4, 2)


@pytest.mark.parametrize("blind", [False, True])
def test_roll_out_gives_agent_frames_and_executed_chunks(simulator, blind):
    agent = TinyModel().build_agent()
    config = replace(EXPERT_CONFIG, expert_share=0.5, max_steps=44, blind=blind)
    for rollout in roll_out(TASKS[:4], [simulator], agent, config, batch=3):
        stream = agent.start(rollout.task.episode.instruction)
        unbatched = EpisodeRollout(rollout.task, simulator, config)
        while not unbatched.outcome:
            frames = simulator.render_frames(unbatched.poses[-1:])
            (decision,) = agent.step([stream], np.zeros_like(frames) if blind else frames)
            unbatched.advance(decision.chunk)
            stream.executed = unbatched.executed[-1]
        assert rollout.executed == unbatched.executed


def test_step_limit_truncates_chunk_without_stop(simulator):
    rollout = run_constant_policy(simulator, (LEFT, LEFT, STOP), expert=None, max_steps=2)
    assert (rollout.outcome, rollout.executed, len(rollout.distances)) == ("step_limit", [(LEFT, LEFT)], 3)


def test_shuffle_tasks_order_depends_only_on_seed():
    assert (
        list(shuffle_tasks(TASKS, 1)) == list(shuffle_tasks(TASKS[::-1], 1)) != list(shuffle_tasks(TASKS, 2))
    )


def test_swap_instructions_changes_every_instruction():
    tasks = [replace_episode(task, instruction="a" if index % 5 else "b") for index, task in enumerate(TASKS)]
    for original, swapped in zip(tasks, swap_instructions(tasks, 0), strict=True):
        assert {original.episode.instruction, swapped.episode.instruction} == {"a", "b"}


def test_roll_out_without_goal_keeps_policy_logits(simulator):
    agent = TinyModel().build_agent()
    task = replace_episode(TASKS[0], goals=())
    (rollout,) = roll_out([task], [simulator], agent, RolloutConfig(8), batch=1)
    assert [tuple(logits.argmax(axis=1)) for logits in rollout.logits] == rollout.executed
    assert (rollout.distances, rollout.failure) == ([], None)


def test_dusk_and_night_are_darker_noisier_and_seeded(simulator):
    grey = np.full((60, 80, 3), 160, np.uint8)

    def build_observation(task=TASKS[0], **overrides):
        return EpisodeRollout(task, simulator, RolloutConfig(8, **overrides)).build_observation(grey)

    day, dusk, night = (build_observation(lighting=lighting)[..., 1] for lighting in ("day", "dusk", "night"))
    assert [view.mean() for view in (day, dusk, night)] == pytest.approx([160, 80.4, 36.8], abs=0.3)
    assert 0 == day.std() < dusk.std() < night.std()
    assert np.array_equal(build_observation(lighting="night")[..., 1], night)
    for other_observation in (
        build_observation(lighting="night", seed=1),
        build_observation(TASKS[1], lighting="night"),
    ):
        assert not np.array_equal(other_observation[..., 1], night)
