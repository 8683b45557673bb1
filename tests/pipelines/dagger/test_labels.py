"""DAgger's labels agree with the demonstrations, and a policy that fails costs no more than the expert."""

import math
from dataclasses import replace

import pytest

from infra.storage.sequences import SequenceStore
from navigation.episodes import read_episodes
from navigation.expert import Expert, ExpertSettings
from navigation.simulators import Simulator
from pipelines.config.loader import PACKAGED_RECIPES, load_recipe
from pipelines.config.stages.rollout import Dagger
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.dagger import trajectories
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from prospect.embodiment import Camera, Embodiment
from tests.support import DATA, LEFT, RIGHT, build_simulator_settings

HOUSE = DATA / "habitat/scenes/house/house.glb"
TASKS = [
    EpisodeTask("reference", episode, HOUSE) for episode in read_episodes(DATA / "habitat/episodes.json.gz")
]
START = (1.0, 0.1, 4.0)
WAYPOINT = (8.8, 0.1, 4.0)
GOAL = (1.0, 0.1, 2.5)
OUT_AND_BACK = replace(
    TASKS[0].episode, start=(*START, 0.0), reference_path=(START, WAYPOINT, GOAL), goals=(GOAL,)
)


@pytest.fixture(scope="module", params=["builtin", pytest.param("habitat", marks=pytest.mark.integration)])
def simulator(request):
    embodiment = Embodiment(camera=Camera(width=40, height=30))
    with Simulator.start(build_simulator_settings(request.param), embodiment) as simulator:
        simulator.load(HOUSE)
        yield simulator


def run_policy(simulator, task, config, chunks=()):
    """The policy proposes `chunks` in order. After the last, the expert acts."""
    rollout = EpisodeRollout(task, simulator, config)
    proposals = iter(chunks)
    while not rollout.outcome:
        rollout.advance(next(proposals, None))
    return rollout


@pytest.mark.parametrize("name", PACKAGED_RECIPES)
def test_dagger_labels_on_demonstrated_path_equal_demonstrations(simulator, name):
    """Imported demonstrations are StreamVLN's, whose radii are the defaults."""
    stages = load_recipe(name).stages.values()
    (dagger,) = (stage for stage in stages if isinstance(stage, Dagger))
    settings = next((stage.expert for stage in stages if stage.kind == "demonstrations"), ExpertSettings())
    turn_chunk = (LEFT, LEFT, RIGHT, RIGHT)
    for task in [*TASKS, EpisodeTask("reference", OUT_AND_BACK, HOUSE)]:
        demonstration = run_policy(simulator, task, RolloutConfig(500, settings))
        assert demonstration.outcome == "stopped"
        imitation = run_policy(simulator, task, RolloutConfig(500, dagger.expert), demonstration.executed)
        assert (imitation.labels, imitation.expert_turns) == (demonstration.labels, 1)

        # A policy that deviates once and returns to the same pose is on the path again.
        detour = run_policy(
            simulator, task, RolloutConfig(500, dagger.expert), [turn_chunk, *demonstration.executed]
        )
        assert detour.labels[1:] == demonstration.labels


def test_recovery_radius_skips_missed_waypoint_only_beyond_it(simulator):
    start = (1.0, 0.1, 4.0)
    waypoint = (2.5, 0.1, 4.0)
    goal = (8.8, 0.1, 4.0)
    episode = replace(OUT_AND_BACK, reference_path=(start, waypoint, goal), goals=(goal,))
    direct_episode = replace(episode, reference_path=())

    def get_label(episode, x, recovery_radius=None):
        """Return the label for a pose 0.6 m to the side of the path, facing along it."""
        pose = (*simulator.snap_point((x, 0.1, 3.4)), -math.pi / 2)
        expert = Expert.start(simulator, episode, ExpertSettings(recovery_radius=recovery_radius))
        expert.advance([pose])
        return expert.plan_chunk(pose)

    x_before_waypoint = 1.5
    x_beyond_waypoint = 3.2
    assert (
        get_label(episode, x_before_waypoint, 1.8)
        == get_label(episode, x_before_waypoint)
        != get_label(direct_episode, x_before_waypoint)
    )
    assert (
        get_label(episode, x_beyond_waypoint, 1.8)
        == get_label(direct_episode, x_beyond_waypoint)
        != get_label(episode, x_beyond_waypoint)
    )
    assert get_label(episode, x_beyond_waypoint, 0.7) == get_label(episode, x_beyond_waypoint)


def test_store_trajectories_at_step_limit_truncates_to_demonstration_length(simulator, tmp_path):
    config = RolloutConfig(500, ExpertSettings())
    turn_chunk = (LEFT,) * 4
    turn_count = len(run_policy(simulator, TASKS[0], config).executed)
    timed_out = run_policy(simulator, TASKS[0], config, [turn_chunk] * 125)
    recovered = run_policy(simulator, TASKS[0], config, [turn_chunk] * 60)
    for rollout in timed_out, recovered:
        rollout.frames = [bytes([turn]) for turn in range(len(rollout.executed) + 1)]
    timed_out_row, recovered_row = trajectories.store_trajectories(
        tmp_path, [timed_out, recovered]
    ).to_pylist()

    assert (len(timed_out.executed), timed_out_row["outcome"], timed_out_row["usable"]) == (
        125,
        "step_limit",
        True,
    )
    assert (
        timed_out_row["turns"]
        == len(timed_out_row["executed"])
        == len(timed_out_row["expert"])
        == turn_count
        < 30
    )
    assert len(timed_out_row["poses"]) == 4 * turn_count + 1
    assert SequenceStore(tmp_path / "frames").index[timed_out_row["frames"]].rows == turn_count + 1
    assert (recovered_row["outcome"], recovered_row["turns"]) == ("stopped", len(recovered.executed))


def test_expert_settings_without_recovery_radius_keep_their_fingerprint():
    assert ExpertSettings().get_fingerprint_fields() == {"waypoint_radius": 0.5, "goal_radius": 0.25}
