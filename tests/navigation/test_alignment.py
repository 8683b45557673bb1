"""Equal actions get equal metrics, whichever simulator recorded the episode."""

import math
import random
from dataclasses import replace

import pytest

from navigation.episodes import read_episodes
from navigation.generate.houses import House
from navigation.generate.routes import make_episodes, sample_house_routes
from navigation.geometry import translate_point
from navigation.metrics import compute_ndtw
from navigation.simulators import Simulator
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval import scoring
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from prospect.actions import Action
from prospect.embodiment import Embodiment
from tests.navigation.test_metrics import HABITAT_METRIC_NAMES
from tests.support import DATA, FORWARD, STOP, build_simulator_settings, get_public_path, load_json

HOUSE = DATA / "habitat/scenes/house/house.glb"
EPISODES = read_episodes(DATA / "habitat/episodes.json.gz", DATA / "habitat/gt_r2r.json.gz")
BUILTIN_HEIGHT = 0.0
HABITAT_HEIGHT = EPISODES[0].start[1]


def score_actions(simulator, scene, episode, actions):
    simulator.load(scene)
    rollout = EpisodeRollout(EpisodeTask("set", episode, scene), simulator, RolloutConfig(len(actions)))
    rollout.advance(tuple(map(Action, actions)))
    stage = Evaluate(kind="eval", episodes="", checkpoint="")
    return scoring.score_rollouts(stage, simulator.embodiment.step, [rollout]).to_pylist()[0]


def make_straight_episode(height, start=(1.5, 4.0), yaw=0.0):
    """Its ground truth is four steps forward."""
    locations = tuple(translate_point((start[0], height, start[1]), yaw, 0.25 * index) for index in range(5))
    return replace(EPISODES[0], start=(*locations[0], yaw), goals=locations[-1:], locations=locations)


@pytest.mark.parametrize("height", [BUILTIN_HEIGHT, HABITAT_HEIGHT])
def test_ground_truth_actions_score_perfectly_at_either_floor_height(simulator, height):
    episode = make_straight_episode(height)
    row = score_actions(simulator, HOUSE, episode, [FORWARD] * 4 + [STOP])
    expected = {"ne": 0, "sr": 1, "spl": 1, "osr": 1, "ndtw": 1, "sdtw": 1, "collisions": 0}
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert row["distances"] == pytest.approx([1, 0.75, 0.5, 0.25, 0, 0], abs=1e-5)
    assert row["poses"][0] == list(episode.start)
    assert row["goals"] == [list(episode.goals[0])]


@pytest.mark.integration
def test_rise_to_navmesh_does_not_hide_collision_on_first_step():
    with Simulator.start(build_simulator_settings("habitat"), Embodiment(), render=False) as simulator:
        simulator.load(HOUSE)
        poses = simulator.apply_actions((1.0, HABITAT_HEIGHT, 3.0, math.pi / 2), [FORWARD] * 8)
        wall_x, _, z, yaw = poses[-1]
        episode = make_straight_episode(BUILTIN_HEIGHT, (wall_x + 0.24, z), yaw)
        assert score_actions(simulator, HOUSE, episode, [FORWARD, STOP])["collisions"] == 1


def test_vertical_error_of_ground_truth_on_another_storey_still_counts(simulator):
    episode = make_straight_episode(BUILTIN_HEIGHT)
    episode = replace(episode, locations=tuple((x, 9.0, z) for x, _, z in episode.locations))
    assert score_actions(simulator, HOUSE, episode, [FORWARD] * 4 + [STOP])["ndtw"] < 0.06


@pytest.mark.parametrize("generating_backend", ["builtin", "habitat"])
@pytest.mark.integration
def test_generated_episodes_score_alike_on_both_simulators(simulator, generating_backend, tmp_path):
    house = House.from_seed(0)
    scene = tmp_path / "house.glb"
    scene.write_bytes(house.export_glb())
    rng = random.Random(0)
    with Simulator.start(
        build_simulator_settings(generating_backend), Embodiment(), render=False
    ) as generator:
        generator.load(scene)
        solved_episodes = make_episodes(generator, scene.name, sample_house_routes(house, rng), 6, rng)
        expected_rows = [
            score_actions(generator, scene, solved.episode, solved.actions) for solved in solved_episodes
        ]
    rows = [score_actions(simulator, scene, solved.episode, solved.actions) for solved in solved_episodes]
    # The simulators slide along walls differently, so only collision-free rollouts have equal paths.
    pairs = [
        pair for pair in zip(rows, expected_rows, strict=True) if not any(row["collisions"] for row in pair)
    ]
    assert len(pairs) >= 3
    for row, expected in pairs:
        assert row["ndtw"] == pytest.approx(1, abs=1e-4)
        assert row["spl"] == pytest.approx(expected["spl"], abs=0.02)  # Their geodesics differ slightly.
        for name in "ne", "sr", "osr", "sdtw":
            assert row[name] == pytest.approx(expected[name], abs=1e-3)


@pytest.mark.integration
def test_reference_runs_keep_their_metrics_on_habitat():
    episodes = {episode.id: episode for episode in EPISODES}
    runs = [run for run in load_json(DATA / "habitat/runs.json.gz")["runs"] if run["settings"] == "r2r"]
    assert len(runs) == 140
    with Simulator.start(build_simulator_settings("habitat"), Embodiment(), render=False) as simulator:
        for run in runs:
            episode = episodes[str(run["episode_id"])]
            row = score_actions(simulator, HOUSE, episode, run["actions"])
            assert row["ndtw"] == compute_ndtw(
                [tuple(pose[:3]) for pose in row["poses"]], episode.locations, 3.0
            )
            for name, reference_name in HABITAT_METRIC_NAMES.items():
                # Against a wall, float32 rounding decides which positions nDTW drops as repeats.
                tolerance = 2e-3 if name.endswith("dtw") else 1e-4
                assert row[name] == pytest.approx(run["metrics"][reference_name], abs=tolerance)


@pytest.mark.integration
def test_habitat_recorded_episode_is_not_aligned_to_another_navmesh():
    """Habitat-lab would count the offset too."""
    episode = make_straight_episode(HABITAT_HEIGHT + 0.2)
    with Simulator.start(build_simulator_settings("habitat"), Embodiment(), render=False) as simulator:
        row = score_actions(simulator, HOUSE, episode, [FORWARD] * 4 + [STOP])
    assert row["ndtw"] == pytest.approx(math.exp(-4 * 0.2 / (3 * 5)), abs=1e-4)


@pytest.mark.parametrize(
    ("simulator_name", "height", "sliding", "is_versioned"),
    [
        ("builtin 1", BUILTIN_HEIGHT, False, False),
        ("builtin 1", HABITAT_HEIGHT, True, True),
        ("habitat-sim 0.2.4", BUILTIN_HEIGHT, True, True),
        ("habitat-sim 0.2.4", HABITAT_HEIGHT, False, False),
        ("habitat-sim 0.3.3", HABITAT_HEIGHT, True, False),
        ("habitat-sim 0.3.3", HABITAT_HEIGHT, False, True),
    ],
)
def test_scoring_version_marks_only_affected_evaluations(simulator_name, height, sliding, is_versioned):
    tasks = [EpisodeTask("set", make_straight_episode(height), HOUSE)]
    inputs = scoring.get_scoring_inputs(simulator_name, Embodiment(sliding=sliding), tasks)
    assert inputs == ({"scoring_version": 2} if is_versioned else {})


def test_r2r_evaluations_on_habitat_keep_their_fingerprints():
    episodes = read_episodes(get_public_path("r2r/v1-3/val_unseen.json.gz"))
    tasks = [EpisodeTask("r2r", episode, HOUSE) for episode in episodes]
    assert scoring.get_scoring_inputs("habitat-sim 0.2.4", Embodiment(), tasks) == {}
