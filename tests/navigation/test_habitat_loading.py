"""Habitat's release number, and the errors for scenes that it loads only in part."""

import os
import signal
from types import SimpleNamespace

import pytest

from navigation.episodes import read_episodes
from navigation.expert import ExpertSettings
from navigation.simulators import Simulator, SimulatorError, child
from navigation.simulators.restarting import RestartingSimulator
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rollout.episode import RolloutConfig
from pipelines.rollout.loop import roll_out
from prospect.embodiment import Camera, Embodiment
from tests.scene_builders import CASES, write_edited_scene
from tests.support import DATA, build_simulator_settings, load_json

HOUSE = DATA / "habitat/scenes/house/house.glb"
START = (7.9, 0.1, 2.1, 0.0)


@pytest.fixture(scope="module")
def habitat():
    embodiment = Embodiment(camera=Camera(width=40, height=30))
    with RestartingSimulator.start(build_simulator_settings("habitat"), embodiment) as simulator:
        yield simulator


def get_load_error(simulator, scene):
    with pytest.raises(SimulatorError) as error:
        simulator.load(scene)
    assert "unlit" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(("name", "cause"), [("ktx2.glb", "BasisImporter"), ("basis.glb", "BasisImporter")])
@pytest.mark.integration
def test_load_with_undecodable_texture_names_scene_texture_and_cause(habitat, name, cause):
    summary, detail, *_ = get_load_error(habitat, CASES / name).splitlines()
    assert summary == f"{CASES / name}: Habitat cannot read texture 0."
    assert cause in detail
    habitat.load(CASES / "plain.glb")
    assert habitat.render_frames([START]).std() > 10


@pytest.mark.integration
def test_load_with_missing_image_file_names_that_texture(habitat, tmp_path):
    def add_texture(document):
        document["images"].append({"uri": "absent.png", "name": "wallpaper"})
        document["textures"].append({"source": 1})
        document["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]["index"] = 1

    message = get_load_error(habitat, write_edited_scene(tmp_path / "scene.glb", add_texture))
    assert "cannot read texture 1 ('wallpaper')" in message
    assert "absent.png" in message


@pytest.mark.integration
def test_load_with_invalid_material_is_rejected(habitat, tmp_path):
    scene = write_edited_scene(
        tmp_path / "scene.glb", lambda document: document["materials"][0].update(alphaMode="FOG")
    )
    message = get_load_error(habitat, scene)
    assert "cannot read a material" in message
    assert "alphaMode" in message


@pytest.mark.parametrize("render", [True, False])
@pytest.mark.integration
def test_load_with_draco_geometry_names_the_extension_and_next_scene_loads(render):
    with Simulator.start(build_simulator_settings("habitat"), Embodiment(), render=render) as simulator:
        _, cause = get_load_error(simulator, CASES / "draco.glb").splitlines()
        assert "KHR_draco_mesh_compression" in cause
        simulator.load(CASES / "plain.glb")
        assert simulator.snap_point(START[:3]) == pytest.approx(START[:3], abs=1e-4)
        assert not render or simulator.render_frames([START]).std() > 10


@pytest.mark.integration
def test_rollout_stores_no_frame_of_scene_with_unreadable_texture(habitat):
    episodes = read_episodes(CASES / "textures.json")[::4]
    tasks = [EpisodeTask("set", episode, CASES / episode.scene) for episode in episodes]
    rollouts = roll_out(tasks, [habitat], None, RolloutConfig(4, ExpertSettings(), frames="png"), batch=1)
    by_scene = {rollout.task.episode.scene: rollout for rollout in rollouts}
    assert by_scene.pop("plain.glb").frames
    assert set(by_scene) == {"ktx2.glb", "basis.glb"}
    for rollout in by_scene.values():
        assert (rollout.outcome, rollout.frames) == ("simulator_failure", [])
        assert "cannot read texture 0" in rollout.failure


@pytest.mark.integration
def test_crash_message_omits_log_lines_of_earlier_requests():
    with Simulator.start(build_simulator_settings("habitat"), Embodiment()) as simulator:
        simulator.load(HOUSE)
        os.kill(simulator.process.pid, signal.SIGKILL)
        with pytest.raises(SimulatorError) as error:
            simulator.render_frames([START])
    assert str(error.value) == f"The simulator crashed during `render_frames`, in {HOUSE}"


@pytest.mark.parametrize(
    ("reported_version", "agent_attributes", "expected"),
    [("0.3.3", {"sensors": property()}, "0.3.4"), ("0.3.3", {}, "0.3.3"), ("0.2.4", {}, "0.2.4")],
)
def test_detect_version_separates_releases_that_report_0_3_3(reported_version, agent_attributes, expected):
    module = SimpleNamespace(__version__=reported_version, Agent=type("Agent", (), agent_attributes))
    assert child.detect_version(module) == expected


@pytest.mark.integration
def test_name_is_0_3_4_exactly_if_motion_without_sliding_differs_from_earlier_releases():
    runs = [run for run in load_json(DATA / "habitat/runs.json.gz")["runs"] if run["settings"] == "rxr"]
    embodiment = Embodiment(height=0.88, radius=0.18, turn=30, sliding=False)
    with Simulator.start(build_simulator_settings("habitat"), embodiment, render=False) as simulator:
        simulator.load(HOUSE)
        end_positions = [
            simulator.apply_actions((*run["positions"][0], run["yaws"][0]), run["actions"])[-1][:3]
            for run in runs
        ]
    matches = [
        position == pytest.approx(run["positions"][-1], abs=1e-3)
        for position, run in zip(end_positions, runs, strict=True)
    ]
    assert (simulator.name == "habitat-sim 0.3.4") == (not all(matches))
