"""One suite for both back ends, against what Habitat recorded in the reference house."""

import ast
import math
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from navigation.episodes import read_episodes
from navigation.expert import Expert, ExpertSettings
from navigation.generate.houses import House
from navigation.geometry import compute_path_length, wrap_angle
from navigation.simulators import Simulator, SimulatorError, SimulatorSettings, child
from navigation.simulators.devices import EglDevice, select_egl_device
from navigation.simulators.simulator import MESA_VENDOR_FILE
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from tests.support import DATA, FORWARD, LEFT, RIGHT, STOP, load_json

RECORDINGS_DIRECTORY = DATA / "habitat"
HOUSE = RECORDINGS_DIRECTORY / "scenes/house/house.glb"
PATHFINDER = load_json(RECORDINGS_DIRECTORY / "pathfinder.json.gz")
EPISODES = read_episodes(RECORDINGS_DIRECTORY / "episodes.json.gz")
ROOF = (7.0, 2.8, 5.0)


@pytest.fixture
def house(simulator):
    simulator.load(HOUSE)
    return simulator


def is_habitat(simulator):
    return simulator.name.startswith("habitat")


def compute_step_errors(simulator, key):
    errors = []
    for step in PATHFINDER["steps"]:
        start = np.array(step["start"])
        target = np.array(step["target"])
        yaw = math.atan2(*(start - target)[::2])
        ((x, _, z, _),) = simulator.apply_actions((*step["start"], yaw), [FORWARD])
        errors.append(math.dist((x, z), step[key][::2]))
    return np.array(errors)


def test_render_frames_recorded_poses_match_habitat(house):
    for frame in load_json(RECORDINGS_DIRECTORY / "frames/frames.json")["frames"]:
        expected = np.array(
            Image.open(RECORDINGS_DIRECTORY / "frames" / frame["file"]).convert("RGB"), dtype=float
        )
        assert abs(house.render_frames([(*frame["position"], frame["yaw"])])[0] - expected).mean() < 0.1


def test_render_frames_same_pose_gives_same_frame(house):
    first, other, again = house.render_frames([EPISODES[0].start, EPISODES[1].start, EPISODES[0].start])
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_apply_actions_open_floor_moves_by_step_and_turn(house):
    poses = house.apply_actions((1.5, 0.1, 4.0, 0.0), [FORWARD, LEFT, RIGHT, RIGHT, FORWARD, STOP])
    turn = math.radians(15)
    assert [pose[3] for pose in poses] == pytest.approx([0, turn, 0, -turn, -turn, -turn])
    assert poses[0][:3:2] == pytest.approx((1.5, 3.75))
    assert poses[-1][:3:2] == pytest.approx((1.5 + 0.25 * math.sin(turn), 3.75 - 0.25 * math.cos(turn)))


@pytest.mark.integration
def test_geodesic_distances_recorded_pairs_match_habitat(house):
    pairs = PATHFINDER["geodesics"]
    distances = np.array(
        [house.compute_geodesic_distances([tuple(pair["start"])], [tuple(pair["end"])])[0] for pair in pairs]
    )
    errors = abs(distances / [pair["geodesic_distance"] for pair in pairs] - 1)
    # Habitat's own routes are up to 11.7% longer than the shortest.
    assert errors.max() < (1e-4 if is_habitat(house) else 0.13)
    assert errors.mean() < 0.015


def test_apply_actions_with_sliding_matches_habitat(house):
    errors = compute_step_errors(house, "sliding")
    assert errors.max() < (1e-4 if is_habitat(house) else 0.2)
    assert errors.mean() < 0.04


@pytest.mark.integration
def test_apply_actions_without_sliding_stops_at_wall(backend):
    with Simulator.start(backend, Embodiment(sliding=False)) as simulator:
        simulator.load(HOUSE)
        errors = compute_step_errors(simulator, "no_sliding")
        x, _, z, _ = simulator.apply_actions((1.0, 0.1, 3.0, math.radians(60)), [FORWARD] * 12)[-1]
    assert errors.mean() < 0.05
    assert 0.1 < x < 0.3
    assert 3.0 - z == pytest.approx((1.0 - x) / math.tan(math.radians(60)), abs=0.02)


def test_apply_actions_random_actions_never_cross_wall(house):
    rng = np.random.default_rng(0)
    pose = EPISODES[0].start
    for next_pose in house.apply_actions(pose, rng.choice([FORWARD, FORWARD, FORWARD, LEFT], 1500)):
        assert house.compute_geodesic_distances([pose[:3]], [next_pose[:3]])[0] < 0.35
        pose = next_pose


def test_geodesic_distances_several_goals_equals_shortest_path_length(house):
    start = EPISODES[0].start[:3]
    (near_goal,) = EPISODES[0].goals
    (far_goal,) = EPISODES[1].goals
    path_lengths = [compute_path_length(house.find_path(start, goal)) for goal in (near_goal, far_goal)]
    assert house.compute_geodesic_distances([start], [near_goal, far_goal]) == pytest.approx(
        [min(path_lengths)], abs=1e-3
    )


def test_navigation_unreachable_point_gives_no_path(house):
    start = EPISODES[0].start
    assert house.compute_geodesic_distances([start[:3]], [ROOF]) == [math.inf]
    assert house.find_path(start[:3], ROOF) == []
    assert house.plan_actions(start, ROOF, 0.25, 4) is None
    assert house.snap_point((90.0, 0.0, 90.0)) is None


def test_sample_points_same_seed_gives_same_navigable_points(house):
    points = house.sample_points(20, 1)
    assert points == house.sample_points(20, 1) != house.sample_points(20, 2)
    assert all(math.dist(house.snap_point(point), point) < 1e-3 for point in points)


def test_plan_actions_reference_episodes_reach_goal_in_similar_step_count(house):
    runs = [
        run for run in load_json(RECORDINGS_DIRECTORY / "runs.json.gz")["runs"] if run["settings"] == "r2r"
    ]
    recorded = {str(run["episode_id"]): run["actions"][:-1] for run in runs if run["kind"] == "expert"}
    for episode in EPISODES:
        actions, end = house.plan_actions(episode.start, episode.goals[0], 0.25, 500)
        assert house.compute_geodesic_distances([end[:3]], episode.goals)[0] < 0.25
        assert house.apply_actions(episode.start, actions)[-1] == end
        assert len(actions) < 1.25 * len(recorded[episode.id])


@pytest.mark.integration
def test_apply_actions_on_habitat_reproduces_recorded_runs(house):
    if not is_habitat(house):
        pytest.skip("the built-in simulator's collisions only approximate Habitat's")
    for run in load_json(RECORDINGS_DIRECTORY / "runs.json.gz")["runs"]:
        if run["settings"] == "r2r" and run["kind"] in ("expert", "noisy", "wall_bump"):
            poses = house.apply_actions((*run["positions"][0], run["yaws"][0]), run["actions"])
            np.testing.assert_allclose([pose[:3] for pose in poses], run["positions"][1:], atol=1e-3)
            assert abs(wrap_angle(poses[-1][3] - run["yaws"][-1])) < 1e-3


def test_expert_reference_path_with_detour_is_followed(house):
    start = (1.0, 0.1, 4.0)
    detour = (8.8, 0.1, 4.0)
    goal = (1.0, 0.1, 2.5)
    episode = replace(EPISODES[0], start=(*start, 0.0), reference_path=(start, detour, goal), goals=(goal,))
    expert = Expert.start(house, episode, ExpertSettings())
    poses = [episode.start]
    chunk = ()
    while STOP not in chunk and len(poses) < 200:
        chunk = expert.plan_chunk(poses[-1])
        assert expert.plan_chunk(poses[-1]) == chunk  # Planning consumes no waypoint.
        poses += house.apply_actions(poses[-1], chunk)
        expert.advance(poses[-len(chunk) :])
    assert chunk[-1] == STOP
    assert min(math.dist(pose[:3], detour) for pose in poses) < 0.52
    assert house.compute_geodesic_distances([poses[-1][:3]], [goal])[0] < 0.25


@pytest.mark.integration
def test_load_alternating_scenes_replaces_navigable_area(house, tmp_path):
    """This holds after many loads too, each of which reopens Habitat."""
    (tmp_path / "a.glb").write_bytes(House.from_seed(0).export_glb())
    shutil.copy(HOUSE, tmp_path / "without_navmesh.glb")
    for _ in range(17):
        for scene, reachable in ("a.glb", False), ("without_navmesh.glb", True):
            house.load(tmp_path / scene)
            assert (house.snap_point((13.5, 0.1, 7.5)) is not None) == reachable


@pytest.mark.integration
def test_load_truncated_file_names_scene(backend, tmp_path):
    (tmp_path / "cut.glb").write_bytes(HOUSE.read_bytes()[:500])
    with (
        Simulator.start(backend, Embodiment()) as simulator,
        pytest.raises(SimulatorError, match=r"cut\.glb"),
    ):
        simulator.load(tmp_path / "cut.glb")


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "crashed"), (signal.SIGSTOP, "did not respond")]
)
def test_request_crash_or_timeout_raises_simulator_error(fault, message):
    with Simulator.start(SimulatorSettings(backend="builtin"), Embodiment()) as simulator:
        simulator.load(HOUSE)
        if fault == signal.SIGSTOP:  # On a loaded machine, starting or exiting could exceed a short timeout.
            simulator._timeout = 0.2
        os.kill(simulator.process.pid, fault)
        with pytest.raises(SimulatorError, match=message):
            simulator.render_frames([EPISODES[0].start])


def test_constructor_starts_no_process(monkeypatch):
    monkeypatch.delattr("subprocess.Popen")
    assert not hasattr(Simulator(SimulatorSettings(backend="builtin"), Embodiment(), None), "process")


@pytest.mark.integration
def test_start_missing_gl_driver_names_packages(monkeypatch, tmp_path):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))
    with pytest.raises(InputError, match="apt-get install libegl1"):
        Simulator.start(SimulatorSettings(backend="builtin"), Embodiment())


def test_start_unusable_habitat_interpreter_does_not_fall_back(tmp_path):
    with pytest.raises(InputError, match=r"simulator\.python: cannot run"):
        Simulator.start(SimulatorSettings(python=str(tmp_path / "python")), Embodiment())
    with pytest.raises(InputError, match="cannot import habitat_sim"):
        Simulator.start(SimulatorSettings(python=sys.executable), Embodiment())


def test_build_command_relative_interpreter_becomes_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert SimulatorSettings(python="env/bin/python").build_command()[0] == str(tmp_path / "env/bin/python")


def test_check_version_unsupported_release_is_rejected():
    for version in "0.2.4", "0.2.5", "0.3.3", "0.3.4":
        child.check_version(version)
    for version in "0.1.7", "0.2.2", "0.4.0":
        with pytest.raises(child.BackendError, match=f"habitat-sim {version} is not supported"):
            child.check_version(version)


def test_child_script_parses_on_python_39_and_imports_only_numpy():
    tree = ast.parse(Path(child.__file__).read_text(), feature_version=(3, 9))
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name).partition(".")[0] for node in imports}
    assert modules - sys.stdlib_module_names == {"numpy"}


@pytest.mark.integration
def test_gpu_rendering_with_only_mesa_is_rejected_with_nvidia_advice(backend, monkeypatch):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(MESA_VENDOR_FILE))
    with pytest.raises(InputError, match=r"compute-only driver.*simulator\.device=cpu") as error:
        Simulator.start(backend, Embodiment(), gpu=True)
    assert "mesa" not in str(error.value).lower()


@pytest.mark.integration
def test_device_cpu_renders_in_software_on_a_gpu_worker(backend, house):
    with Simulator.start(
        backend.copy_with_overrides({"device": "cpu"}), house.embodiment, gpu=True
    ) as simulator:
        simulator.load(HOUSE)
        assert "llvmpipe" in simulator.get_renderer_name()
        assert simulator.name == house.name
        frames = simulator.render_frames([EPISODES[0].start])
    assert abs(frames.astype(float) - house.render_frames([EPISODES[0].start])).mean() < 1


@pytest.mark.integration
def test_navigation_without_rendering_needs_no_egl_driver(backend, house, monkeypatch, tmp_path):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))
    scene = Path(shutil.copy(HOUSE, tmp_path / "without_navmesh.glb"))
    start = EPISODES[0].start
    actions = [FORWARD, LEFT, FORWARD, FORWARD] * 10
    with Simulator.start(backend, Embodiment(), render=False) as simulator:
        for path in HOUSE, scene:
            house.load(path)
            simulator.load(path)
            assert simulator.apply_actions(start, actions) == house.apply_actions(start, actions)
        with pytest.raises(ValueError, match="render=False"):
            simulator.render_frames([start])


def test_select_egl_device_follows_cuda_order_and_never_substitutes_software():
    hidden_gpu = EglDevice([], None)
    software = EglDevice(["EGL_MESA_device_software"], None)
    other_gpu, second_gpu, first_gpu = (EglDevice(["EGL_NV_device_cuda"], index) for index in (None, 1, 0))
    devices = [hidden_gpu, other_gpu, second_gpu, first_gpu, software]
    assert [select_egl_device(devices, name) for name in ("gpu", "cpu", "default")] == [3, 4, 0]
    assert select_egl_device([hidden_gpu, other_gpu, software], "gpu") == 1  # The only accessible GPU.
    for devices, name in ([software], "gpu"), ([other_gpu, second_gpu], "gpu"), ([first_gpu], "cpu"):
        with pytest.raises(LookupError, match=f"none of the {len(devices)} EGL devices"):
            select_egl_device(devices, name)
