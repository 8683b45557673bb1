"""Plugins from other packages: loading, settings, trust, staleness and upload."""

import importlib
import json
import os
import subprocess
import sys
import uuid

import pytest
from ray import cloudpickle

from infra.cluster.worker_plugins import JOB_CONFIG_VARIABLE, add_plugin_setup, stage_plugin_upload
from model.agent import Agent
from model.card import CARD_FILE, Card
from model.config import ModelConfig
from model.loading.initialization import resolve_backbone_config
from model.loading.integrity import verify_checkpoint
from model.plugin_kinds import ENCODERS
from pipelines.config.loader import PACKAGED_RECIPES, load_recipe, validate_recipe
from pipelines.config.spatial_settings import reject_ignored_settings
from pipelines.config.variants import apply_variants
from pipelines.core.source import SOURCE_ROOT, hash_source
from pipelines.teacher_cache import directories
from prospect import plugin_sources, plugins
from prospect.errors import InputError
from prospect.plugin_sources import copy_plugins
from tests.model.released import write_llava
from tests.model.tiny import TinyModel, generate_frames
from tests.pipelines.dagger.import_helpers import create_job, run_import
from tests.pipelines.miniature_data import generate_grey_frames, write_frames
from tests.support import load_json

ENCODER = """
from typing import Annotated
import torch
from model.encoders import Encoder
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, Settings

class Sizes(Settings):
    width: int = 5
    threads: Annotated[int, EXCLUDE_FROM_FINGERPRINT] = 1

class Network(torch.nn.Linear):
    def encode_frames(self, frames):
        return self(frames[:, ::10, ::10] / 255)

    def advance(self, encoded, states, run):
        return encoded.flatten(1, 2), list(states)

def get_width(config):
    return config.settings.width

def build_network(config):
    return Network(3, get_width(config))

ENCODER = Encoder(build_network, torch.load, get_width, lambda *_: 0, settings_class=Sizes)
"""
FAMILY = """
import dataclasses
import torch
from model.backbones import llava
from prospect.settings import Settings

class Scale(Settings):
    scale_count: int = 1

def build_projector(config):
    projector = llava.Projector(config)
    projector.scales = torch.nn.Parameter(torch.ones(config.backbone.settings.scale_count))
    return projector

FAMILY = dataclasses.replace(llava.FAMILY, projector=build_projector, settings_class=Scale)
"""
FORMAT = """
from pipelines.dagger.formats import Entry, Format, Listing
from prospect.settings import Settings

class Text(Settings):
    instruction: str

def read(directory, embodiment, settings):
    files = sorted(map(str, directory.glob("*.jpg")))
    if files:
        return Listing([Entry("1", "route", [settings.instruction], bytes([1, 0]), 2, files)], "")

FORMAT = Format(read, Text)
"""
SIDE_EFFECT = "open(__file__ + '.imported', 'w').close()\nENCODER = None"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The name of a package in the working directory, which is not on `sys.path`."""
    name = f"lab_{uuid.uuid4().hex[:8]}"
    (tmp_path / name).mkdir()
    modules = {"__init__": "", "encoder": ENCODER, "family": FAMILY, "format": FORMAT, "unsafe": SIDE_EFFECT}
    for module_name, source in modules.items():
        (tmp_path / name / f"{module_name}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(plugins, "_loaded_modules", set())
    return name


def write_entry_point(directory, distribution_name, line):
    """Install a distribution that has the entry point `line` among the encoders."""
    metadata_directory = directory / distribution_name / f"{distribution_name}-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text(f"Name: {distribution_name}\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(f"[prospect.encoders]\n{line}\n")
    sys.path.append(str(metadata_directory.parent))


def load_model(package, *overrides):
    return load_recipe("smoke", [f"model.spatial.encoder={package}.encoder:ENCODER", *overrides]).model


def write_card(checkpoint_directory, **model_fields):
    """Write a checkpoint of empty files, whose card has `model_fields` without their being validated."""
    checkpoint_directory.mkdir()
    for name in "tokenizer.json", "policy.safetensors", "spatial.safetensors":
        (checkpoint_directory / name).touch()
    model = {"backbone": {"weights": "random"}, "spatial": {"weights": "random"}}
    for name, value in model_fields.items():
        model[name] = model.get(name, {}) | value
    (checkpoint_directory / CARD_FILE).write_text(
        json.dumps({"model": model, "embodiment": {}, "teachers": ""})
    )
    return checkpoint_directory


def test_encoder_and_family_by_import_path_save_and_load_with_settings(package, tmp_path):
    backbone = load_recipe("smoke").model.backbone.model_dump()
    TinyModel(
        spatial={"encoder": f"{package}.encoder:ENCODER", "settings": {"width": 7}},
        backbone=backbone | {"family": f"{package}.family:FAMILY", "settings": {"scale_count": 3}},
    ).save_checkpoint(tmp_path / "checkpoint")
    stored_model = load_json(tmp_path / "checkpoint" / CARD_FILE)["model"]
    assert stored_model["spatial"]["settings"] == {"width": 7, "threads": 1}
    agent = Agent.load(tmp_path / "checkpoint")
    assert agent.spatial.network.weight.shape == (7, 3)
    assert agent.policy.projector.scales.shape == (3,)
    assert agent.step([agent.start("go")], generate_frames(1))[0].chunk


def test_family_by_import_path_reads_pretrained_weights_or_rejects_other_model(package, tmp_path):
    (tmp_path / package / "same.py").write_text("from model.backbones.llava import FAMILY")
    (tmp_path / package / "other.py").write_text("from model.backbones.smolvlm import FAMILY")
    (tmp_path / "weights").mkdir()
    write_llava(tmp_path / "weights", "onevision", False)

    def resolve_config(module_name):
        backbone = {"weights": str(tmp_path / "weights"), "family": f"{package}.{module_name}:FAMILY"}
        return resolve_backbone_config(ModelConfig(backbone=backbone, spatial={"weights": "random"}))

    config = resolve_config("same")
    assert (config.backbone.family, config.grid) == (f"{package}.same:FAMILY", 3)
    with pytest.raises(InputError, match="is a 'llava_onevision' model"):
        resolve_config("other")


def test_plugin_settings_change_fingerprint_unless_excluded_or_default(package):
    def hash_identity(*overrides):
        return load_model(package, *overrides).hash_teacher_identity()

    assert hash_identity("model.spatial.settings.width=6") != hash_identity()
    assert hash_identity("model.spatial.settings.width=5") == hash_identity()
    assert hash_identity("model.spatial.settings.threads=2") == hash_identity()


def test_plugin_settings_survive_dump_and_conflict_with_other_values(package):
    recipe = load_recipe("smoke", [f"model.spatial.encoder={package}.encoder:ENCODER"])
    varied_recipe = apply_variants(recipe, ["model.spatial.settings.width=6"])
    assert validate_recipe(varied_recipe.model_dump(mode="json", exclude_unset=True), "dump") == varied_recipe
    assert varied_recipe.model.find_conflicts(recipe.model) == ["spatial.settings.width is 6, not 5"]
    assert apply_variants(recipe, ["model.spatial.encoder=cut3r"]).model.spatial.settings is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("settings.widht=3", "widht is not a setting. Did you mean 'width'"),
        ("settings.width=wide", "width: Input should be a valid integer"),
        ("settings.width=true", "width is not a boolean setting"),
        ("settings=3", "Input should be a valid dictionary"),
        ("encoder=no_such_module:ENCODER", "cannot be imported: ModuleNotFoundError"),
        ("encoder=os:getcwd", "must be an instance of model.encoders.Encoder"),
        ("encoder=__main__:ENCODER", "Move it to a module"),
    ],
)
def test_recipe_with_invalid_plugin_is_rejected(package, override, message):
    with pytest.raises(InputError, match=message):
        load_model(package, f"model.spatial.{override}")


def test_recipe_with_settings_for_builtin_encoder_is_rejected():
    with pytest.raises(InputError, match="cut3r has no settings"):
        load_recipe("smoke", ["model.spatial.settings.width=3"])


def test_entry_point_of_two_packages_is_rejected(package, tmp_path):
    write_entry_point(tmp_path, "first", f"mine = {package}.encoder:ENCODER")
    assert load_recipe("smoke", ["model.spatial.encoder=mine"]).model.spatial.settings.width == 5
    write_entry_point(tmp_path, "second", f"mine = {package}.unsafe:ENCODER")
    with pytest.raises(InputError, match="Several packages"):
        ENCODERS.load("mine")


@pytest.mark.parametrize(("part", "field"), [("spatial", "encoder"), ("backbone", "family")])
def test_card_with_untrusted_import_path_imports_nothing(package, tmp_path, part, field):
    name = f"{package}.unsafe:ENCODER"
    checkpoint = write_card(tmp_path / "checkpoint", **{part: {field: name, "settings": {"width": 1}}})
    verify_checkpoint(checkpoint)
    assert getattr(Card.read(checkpoint, load_plugins=False).model, part).settings == {"width": 1}
    with pytest.raises(InputError, match=f"set PROSPECT_TRUSTED_PLUGINS={name}"):
        Agent.load(checkpoint)
    assert package not in sys.modules
    assert not list(tmp_path.rglob("*.imported"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"spatial": {"encoder": "os:getcwd"}}, "must be an instance"),
        ({"spatial": {"encoder": "absent"}}, "needs the spatial encoder 'absent'"),
        ({"losses": {"os:getcwd": 1}}, "is an import path"),
    ],
)
def test_card_naming_non_plugin_is_rejected(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        Card.read(write_card(tmp_path / "checkpoint", **fields))


@pytest.mark.parametrize("source_of_trust", ["variable", "entry point", "recipe"])
def test_card_with_trusted_import_path_loads_settings(package, tmp_path, monkeypatch, source_of_trust):
    name = f"{package}.encoder:ENCODER"
    if source_of_trust == "variable":
        monkeypatch.setenv(plugins.TRUST_VARIABLE, f"other:NAME,{name}")
    elif source_of_trust == "entry point":
        write_entry_point(tmp_path, "lab", f"mine = {name}")
    else:
        load_model(package)
    checkpoint = write_card(tmp_path / "checkpoint", spatial={"encoder": name, "settings": {"width": 9}})
    assert Card.read(checkpoint).model.spatial.settings.width == 9


def test_card_with_absent_loss_opens(tmp_path):
    assert Card.read(write_card(tmp_path / "checkpoint", losses={"absent": 1})).model.losses == {"absent": 1}


def test_source_digest_covers_plugin_package_and_imported_siblings(package, tmp_path):
    (tmp_path / package / "lazy.py").write_text(f"def run():\n    import json, {package}_helper")
    (tmp_path / f"{package}_helper.py").touch()
    model = load_model(package)

    def compute_digests():
        return hash_source([], model.list_plugin_modules()), directories._get_code_digest(model)

    digests = compute_digests()
    (tmp_path / "unrelated.py").write_text("edited = True")
    assert compute_digests() == digests
    for path in tmp_path / package / "encoder.py", tmp_path / f"{package}_helper.py":
        path.write_text(f"{path.read_text()}\nedited = True")
        assert set(compute_digests()).isdisjoint(digests)
        digests = compute_digests()


def test_source_digest_ignores_builtin_plugins():
    module_names = load_recipe("smoke").model.list_plugin_modules()
    assert hash_source(["model/*.py"], module_names) == hash_source(["model/*.py"])


def test_copied_plugins_provide_entry_points_data_and_same_digest(package, tmp_path):
    (tmp_path / package / "table.csv").write_text("1,2")
    (tmp_path / package / "__init__.py").write_text(f"import {package}_helper")
    (tmp_path / f"{package}_helper.py").touch()
    (tmp_path / "private.py").touch()
    write_entry_point(tmp_path, "lab", f"mine = {package}.encoder:ENCODER")
    copy_plugins(tmp_path / "upload")
    assert (tmp_path / "upload" / package / "table.csv").is_file()
    assert not (tmp_path / "upload/private.py").exists()
    program = (
        "from model.plugin_kinds import ENCODERS; from pipelines.core.source import hash_source;"
        "print(hash_source([], [ENCODERS.get_module_name('mine')]))"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'upload'}:{SOURCE_ROOT}"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd="/", env=environment, text=True)
    assert output.strip() == hash_source([], [package])


def test_copy_plugins_oversized_package_is_skipped_with_warning(package, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        plugin_sources.logger, "warning", lambda text, *values: warnings.append(text % values)
    )
    monkeypatch.setattr(plugin_sources, "MAX_PACKAGE_BYTES", 10)
    load_model(package)
    assert not copy_plugins(tmp_path / "upload")
    assert any(f"{package} is not uploaded" in warning for warning in warnings)


def test_stage_plugin_upload_copies_loaded_plugin_except_in_submitted_job(package, tmp_path, monkeypatch):
    load_model(package)
    assert stage_plugin_upload(tmp_path / "upload") == {"working_dir": str(tmp_path / "upload")}
    assert (tmp_path / "upload" / package / "encoder.py").is_file()
    monkeypatch.setenv(JOB_CONFIG_VARIABLE, json.dumps({"runtime_env": {"working_dir": "gcs://code.zip"}}))
    assert stage_plugin_upload(tmp_path / "upload") == {}


def test_worker_setup_hook_finds_driver_module_from_other_directory(package, tmp_path):
    plugins.find_top_level_spec(package)
    hook = cloudpickle.dumps(add_plugin_setup(importlib.invalidate_caches, is_local=True))
    program = f"import pickle, sys; pickle.load(sys.stdin.buffer)(); import {package}.unsafe"
    subprocess.run([sys.executable, "-c", program], cwd="/", input=hook, check=True)
    assert (tmp_path / package / "unsafe.py.imported").is_file()


def test_format_by_import_path_imports_with_settings_and_tracks_source(package, tmp_path):
    write_frames(tmp_path / "data", generate_grey_frames(2))
    settings = {"format": f"{package}.format:FORMAT", "format_settings": {"instruction": "Go."}}
    (row,) = run_import(tmp_path / "data", tmp_path / "root", **settings)
    assert (row.instruction, row.actions) == ("Go.", [1, 0])
    job = create_job(tmp_path / "data", tmp_path / "root", **settings)
    assert job.stage.get_fingerprint_fields()["format_settings"] == {"instruction": "Go."}
    source_digest = job.hash_source()
    (tmp_path / package / "format.py").write_text(f"{FORMAT}\nedited = True")
    assert job.hash_source() != source_digest
    with pytest.raises(InputError, match="is not in the format"):
        create_job(tmp_path / package, tmp_path / "root", **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format_settings": {"instruction": "Go."}}, "needs a valid `format`"),
        ({"format": "sessions", "annotations": "a.json"}, "applies to the format streamvln"),
        ({"format": "streamvlm"}, "Did you mean 'streamvln'"),
    ],
)
def test_import_stage_with_inapplicable_format_setting_is_rejected(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        create_job(tmp_path, tmp_path, **settings)


@pytest.mark.parametrize(
    ("variants", "name"),
    [(["model.spatial.vggt.depth=2"], "vggt.depth"), (["vggt", "model.spatial.state_size=5"], "state_size")],
)
def test_setting_of_unselected_encoder_is_rejected(variants, name):
    with pytest.raises(InputError, match=f"(?s)no effect.*model.spatial.{name}"):
        reject_ignored_settings(apply_variants(load_recipe("smoke"), variants).model.spatial)


@pytest.mark.parametrize("name", PACKAGED_RECIPES)
def test_packaged_encoder_variants_have_no_rejected_settings(name):
    recipe = load_recipe(name)
    for variant in "both", "vggt", "infinite-vggt":
        reject_ignored_settings(apply_variants(recipe, [variant]).model.spatial)
