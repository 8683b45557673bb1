"""Every stage that uses scenes rejects those that its simulator cannot simulate, before any work."""

import json
import shutil

import pytest

from navigation.scene_checks import backends
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EpisodeDataset
from pipelines.data.scenes import hash_scene
from tests.pipelines.eval.conftest import checkpoint as checkpoint
from tests.pipelines.miniature_data import write_json
from tests.scene_builders import CASES, PLAIN, write_edited_scene
from tests.support import build_simulator_settings, load_json

pytestmark = pytest.mark.integration  # Each test starts a simulator process.

TWO_FLOORS = load_json(CASES / "twofloor.json")["episodes"]
UPSTAIRS_MESSAGE = "twofloor.glb: episode 5 reaches y = 3.00 m, on another floor"


@pytest.fixture(autouse=True)
def empty_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PROSPECT_SCRATCH", str(tmp_path / "scratch"))


def write_recipe(tmp_path, stage, episodes=CASES / "twofloor.json", scenes=CASES, backend="builtin"):
    recipe = {
        "simulator": build_simulator_settings(backend).model_dump(),
        "resources": {"workers": 1, "gpus": 0, "cpus": 1},
        "data": {"custom": {"episodes": str(episodes), "scenes": str(scenes)}},
        "stages": {"only": stage},
    }
    write_json(tmp_path / "recipe.yaml", recipe)
    return tmp_path / "recipe.yaml"


@pytest.fixture
def get_run_error(tmp_path, capsys):
    def get_run_error(stage, **options):
        recipe_path = write_recipe(tmp_path, stage, **options)
        assert main(["run", str(recipe_path), f"--out={tmp_path / 'out'}"]) == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return get_run_error


DEMONSTRATIONS = {"kind": "demonstrations", "episodes": ["custom"]}


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("twofloor.json", [UPSTAIRS_MESSAGE, "4 such episodes"]),
        (
            "textures.json",
            ["ktx2.glb: texture 0 is compressed as KTX2", "basis.glb: texture 0 is compressed"],
        ),
        ("cm.json", ["cm.glb: its rooms are about 250 m high. Its units must be metres"]),
        ("onebad.json.gz", ["draco.glb: its geometry is compressed with Draco"]),
    ],
)
def test_demonstrations_unsupported_scene_is_rejected_naming_habitat(get_run_error, name, messages):
    error = get_run_error(DEMONSTRATIONS, episodes=CASES / name)
    assert all(message in error for message in [*messages, "use Habitat"]), error
    assert "plain.glb" not in error


@pytest.mark.parametrize("backend", ["builtin", "habitat"])
def test_generate_y_up_and_centimetres_are_rejected(get_run_error, backend):
    scenes = [str(CASES / name) for name in ("plain.glb", "yup.glb", "cm.glb")]
    error = get_run_error({"kind": "generate", "scenes": scenes}, backend=backend)
    assert "yup.glb: it is Y-up" in error
    assert "cm.glb: its rooms" in error
    assert "plain.glb" not in error


@pytest.mark.parametrize("backend", ["builtin", "habitat"])
def test_generate_external_texture_is_rejected(get_run_error, tmp_path, backend):
    scene = write_edited_scene(
        tmp_path / "a.glb", lambda document: document.update(images=[{"uri": "wall.png"}])
    )
    assert "'wall.png'" in get_run_error({"kind": "generate", "scenes": [str(scene)]}, backend=backend)


@pytest.mark.parametrize("kind", ["dagger", "eval", "evals"])
def test_policy_stage_upper_floor_is_rejected(get_run_error, checkpoint, kind):
    stages = {
        "dagger": {"episodes": ["custom"], "checkpoint": str(checkpoint)},
        "eval": {"episodes": "custom", "checkpoint": str(checkpoint)},
        "evals": {"episodes": ["custom"], "checkpoints": [str(checkpoint)]},
    }
    assert UPSTAIRS_MESSAGE in get_run_error({"kind": kind, **stages[kind]})


def test_import_upper_floor_is_rejected(get_run_error, tmp_path):
    annotation = {"id": 5, "video": "images/5", "instructions": ["Go."], "actions": [-1, 1, 1]}
    write_json(tmp_path / "recorded/annotations.json", [annotation])
    embodiment = {"turn": 15, "camera": {"width": 64, "height": 48}}
    stage = {"kind": "import", "folder": str(tmp_path / "recorded"), "embodiment": embodiment}
    assert UPSTAIRS_MESSAGE in get_run_error(stage | {"episodes": "custom"})


def test_plan_upper_floor_is_a_problem(tmp_path, capsys):
    assert main(["plan", str(write_recipe(tmp_path, DEMONSTRATIONS)), "--json"]) == 2
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert UPSTAIRS_MESSAGE in problem


def test_plan_on_habitat_accepts_two_floors(tmp_path):
    assert main(["plan", str(write_recipe(tmp_path, DEMONSTRATIONS, backend="habitat"))]) == 0


def test_passed_check_is_repeated_only_after_a_scene_or_a_route_changes(tmp_path, monkeypatch):
    loaded_scenes = []
    load_meshes = backends.load_meshes

    def record_load(scene, textures):
        loaded_scenes.append(scene)
        return load_meshes(scene, textures=textures)

    monkeypatch.setattr(backends, "load_meshes", record_load)
    recipe = load_recipe(str(write_recipe(tmp_path, DEMONSTRATIONS, tmp_path / "custom.json", tmp_path)), [])
    simulators = {}

    def list_problems():
        context = RunContext(recipe, tmp_path, simulators=simulators)
        EpisodeDataset.from_name(context, "custom")
        return list(map(str, context.problems))

    shutil.copy(PLAIN, tmp_path / "twofloor.glb")
    write_json(tmp_path / "custom.json", {"episodes": TWO_FLOORS[:4]})
    assert list_problems() == list_problems() == []
    assert len(loaded_scenes) == 1

    write_json(tmp_path / "custom.json", {"episodes": TWO_FLOORS[1:5]})
    assert UPSTAIRS_MESSAGE in list_problems()[0]
    write_json(tmp_path / "custom.json", {"episodes": TWO_FLOORS[:4]})
    shutil.copy(CASES / "ktx2.glb", tmp_path / "twofloor.glb")
    assert "KTX2" in list_problems()[0]


def test_scene_checksum_covers_the_stage_configuration(tmp_path):
    scene = shutil.copyfile(PLAIN, tmp_path / "a.glb")
    bare_checksum = hash_scene(scene)
    write_json(tmp_path / "a.stage_config.json", {"up": [0, 1, 0]})
    assert hash_scene(scene) != bare_checksum
