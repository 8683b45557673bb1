import math
import random
import statistics
from dataclasses import replace

import numpy as np
import pytest

from navigation.episodes import get_ground_truth_path, read_episodes, write_episodes
from navigation.generate.furniture import COLOURS
from navigation.generate.houses import House
from navigation.generate.routes import Route, make_episodes, sample_house_routes, sample_scene_routes
from navigation.geometry import compute_bearing, translate_point
from prospect.actions import Action
from tests.support import DATA, STOP, get_public_path


def load_house(simulator, house, path):
    path.write_bytes(house.export_glb())
    simulator.load(path)


def assert_solved(simulator, solved_episodes):
    for solved in solved_episodes:
        end = simulator.apply_actions(solved.episode.start, [Action(code) for code in solved.actions])[-1]
        assert solved.actions.index(STOP) == len(solved.actions) - 1
        assert simulator.compute_geodesic_distances([end[:3]], solved.episode.goals)[0] < 0.25


def test_house_same_seed_gives_same_file():
    assert (
        House.from_seed(1).export_glb() == House.from_seed(1).export_glb() != House.from_seed(2).export_glb()
    )


@pytest.mark.parametrize("region_count", [2, 3, 4])
def test_house_landmarks_are_distinct_reachable_and_correctly_coloured(simulator, tmp_path, region_count):
    for seed in range(4):
        house = House.from_seed(seed, region_count)
        load_house(simulator, house, tmp_path / f"{seed}.glb")
        assert len({landmark.name.split()[0] for landmark in house.landmarks}) == len(house.landmarks) >= 6
        for landmark in house.landmarks:
            assert simulator.compute_geodesic_distances([house.doors[0]], [landmark.approach])[0] < 20
            frames = simulator.render_frames(
                [(*landmark.approach, quarter * math.pi / 2) for quarter in range(4)]
            )
            centres = frames[:, 120, 160].astype(float)
            colour = np.array(COLOURS[landmark.name.split()[0]])
            shades = np.linspace(0.6, 1, 41)[:, None, None]
            assert abs(centres - shades * colour).max(axis=-1).min() < 3


def test_make_episodes_in_house_are_long_and_often_cross_door(simulator, tmp_path):
    solved_episodes = []
    crossings = []
    rng = random.Random(0)
    for seed in range(8):
        house = House.from_seed(seed)
        load_house(simulator, house, tmp_path / f"{seed}.glb")
        for solved in make_episodes(simulator, "house", sample_house_routes(house, rng), 15, rng):
            door_x = house.doors[0][0]
            crosses_door = (solved.episode.start[0] - door_x) * (solved.episode.goals[0][0] - door_x) < 0
            assert crosses_door == ("through the door" in solved.episode.instruction)
            assert_solved(simulator, [solved])
            solved_episodes.append(solved)
            crossings.append(crosses_door)
    assert statistics.fmean(solved.geodesic for solved in solved_episodes) >= 4
    assert statistics.fmean(crossings) >= 0.4

    path = tmp_path / "val.json.gz"
    write_episodes(path, solved_episodes)
    stored_episodes = read_episodes(path, get_ground_truth_path(path))
    for number, (stored, solved) in enumerate(zip(stored_episodes, solved_episodes, strict=True), 1):
        assert stored.start == pytest.approx(solved.episode.start)
        assert stored == replace(solved.episode, id=str(number), start=stored.start)


@pytest.mark.parametrize("scene", ["reference house", "small house"])
@pytest.mark.integration
def test_make_episodes_in_external_scene_are_solved(simulator, scene):
    if scene == "small house":
        simulator.load(get_public_path("scenes/small_house/small_house.glb"))
    else:
        simulator.load(DATA / "habitat/scenes/house/house.glb")
    rng = random.Random(0)
    solved_episodes = make_episodes(simulator, scene, sample_scene_routes(simulator, rng), 10, rng)
    assert_solved(simulator, solved_episodes)
    assert all(
        solved.episode.start[1] < 0.5 and solved.episode.instruction.endswith("stop.")
        for solved in solved_episodes
    )


def test_format_instruction_names_each_turn():
    start = (0.0, 0.0, 0.0)
    door = translate_point(start, math.radians(100), 2)
    goal = translate_point(door, compute_bearing(start, door) - math.radians(40), 2)
    route = Route([start, door, goal], ["go through the door", "stop at the red fridge"])
    assert (
        route.format_instruction(0)
        == "Turn left and go through the door. Bear right and stop at the red fridge."
    )
    assert route.format_instruction(math.radians(250)).startswith("Turn sharp right")
