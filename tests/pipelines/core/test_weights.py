"""Hub revisions, with the hub's client reading a temporary cache in offline mode."""

import json
import shutil

import huggingface_hub
import pytest
from safetensors.torch import load_file, save_file

from model.config import ModelConfig
from pipelines.cli import main
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.weights import REVISIONS_FILE
from tests.model.released import write_llava
from tests.model.tiny import CUT3R
from tests.pipelines.commands import run_in_process
from tests.pipelines.miniature_data import create_parent, write_json

NAME = "some-lab/tiny-llava"
FIRST_COMMIT = "1" * 40
SECOND_COMMIT = "2" * 40


@pytest.fixture
def move_main(tmp_path, monkeypatch):
    """A repository with two commits whose weights differ. Returns a function that points `main` at one."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub" / f"models--{NAME.replace('/', '--')}"
    write_llava(repository / "snapshots" / FIRST_COMMIT, "onevision")
    second = shutil.copytree(
        repository / "snapshots" / FIRST_COMMIT, repository / "snapshots" / SECOND_COMMIT
    )
    shard = second / "model-00001-of-00002.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(shard).items()}, shard)
    create_parent(repository / "refs/main").write_text(FIRST_COMMIT)
    return (repository / "refs/main").write_text


def make_recipe_fields(weights):
    spatial = CUT3R | {"weights": "random", "image_size": 64}
    model = {"backbone": {"weights": weights}, "spatial": spatial, "fusion": {"head_size": 16}}
    return {"model": model, "resources": {"gpus": 0}, "stages": {"released": {"kind": "export"}}}


def build_context(root, weights=NAME):
    return RunContext(Recipe(**make_recipe_fields(weights)), root)


@pytest.mark.integration
def test_upstream_commit_does_not_change_existing_root(tmp_path, move_main):
    recipe = tmp_path / "recipe.yaml"
    write_json(recipe, make_recipe_fields(NAME))
    root = tmp_path / "run"
    assert main(["plan", str(recipe), f"--out={root}"]) == 0
    assert not root.exists()
    expected_outputs = run_in_process("run", recipe, out=root)
    teacher_identity = build_context(root).get_model_config(None).hash_teacher_identity()
    assert json.loads((root / REVISIONS_FILE).read_text()) == {NAME: f"{NAME}@{FIRST_COMMIT}"}

    move_main(SECOND_COMMIT)
    assert run_in_process("run", recipe, out=root) == expected_outputs
    assert build_context(root).get_model_config(None).hash_teacher_identity() == teacher_identity
    assert build_context(tmp_path / "new").get_model_config(None).hash_teacher_identity() != teacher_identity


def test_get_model_config_explicit_revision_overrides_saved_pin(tmp_path, move_main):
    first_run = build_context(tmp_path)
    first = first_run.get_model_config(None)
    first_run.revisions.save_pins()
    second = build_context(tmp_path, f"{NAME}@{SECOND_COMMIT}").get_model_config(None)
    assert second.backbone.weights == f"{NAME}@{SECOND_COMMIT}"
    assert second.backbone.checksum != first.backbone.checksum


def test_resolve_weights_in_new_root_keeps_checkpoint_commit(tmp_path, move_main):
    stored = ModelConfig.model_validate_json(
        build_context(tmp_path / "old").get_model_config(None).model_dump_json()
    )
    assert stored.backbone.weights == f"{NAME}@{FIRST_COMMIT}"
    move_main(SECOND_COMMIT)
    context = build_context(tmp_path / "new")
    assert context.resolve_weights(stored) == stored
    assert not context.problems


def test_fingerprint_fields_exclude_hub_revision(tmp_path, move_main):
    (snapshot,) = tmp_path.glob(f"hub/*/snapshots/{FIRST_COMMIT}")
    from_directory = build_context(tmp_path, str(snapshot)).get_model_config(None)
    assert (
        build_context(tmp_path).get_model_config(None).get_fingerprint_fields()
        == from_directory.get_fingerprint_fields()
    )


def test_get_model_config_unknown_revision_is_named_in_error(tmp_path, move_main):
    context = build_context(tmp_path, f"{NAME}@v9")
    context.get_model_config(None)
    (problem,) = context.problems
    assert f"{NAME}@v9 is not a directory, and cannot be downloaded from the hub" in str(problem)
