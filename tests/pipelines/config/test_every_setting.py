"""Changing any field of a recipe changes a fingerprint, is rejected, or is declared not to affect results.

The fields are enumerated from `Recipe`, so a new one is tested too. No stage runs.
"""

import ast
import importlib.util
import json
import shutil

import pytest

from pipelines.config.loader import apply_overrides, read_fields, validate_recipe
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.outputs import Manifest, Output, hash_files
from pipelines.core.reuse import collect_fingerprint_inputs, get_fingerprint
from pipelines.core.source import PACKAGES, SOURCE_ROOT
from pipelines.orchestration.job_registry import JOBS
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from tests.pipelines.config.settings_fields import get_changed_value, iterate_fields
from tests.pipelines.miniature_data import build_chat_row, generate_grey_frames, write_frames, write_json
from tests.support import DATA, load_json

NO_EFFECT_ON_RESULTS = {
    "sizes the workers": [
        "Resources.workers",
        "Resources.cpus",
        "Resources.gpus",
        "Rollout.simulators",
        "Rollout.batch",
        "Cache.batch",
        "Validation.simulators",
        "Validation.batch",
        "ReinforcementLearning.simulators",
        "ReinforcementLearning.batch",
    ],
    "trades memory for time, with equal gradients": [
        "Optimization.zero",
        "Optimization.offload_optimizer",
        "Optimization.activation_checkpointing",
        "Optimization.row_tokens",
        "Optimization.rows",
    ],
    "recovers from faults": [
        "Optimization.snapshot_minutes",
        "Optimization.snapshot_every",
        "Optimization.restarts",
        "SimulatorSettings.timeout",
    ],
    "decides only whether the stage fails": ["ReinforcementLearning.max_skipped_steps"],
    "selects the device that renders": ["SimulatorSettings.device"],
    "locates latents that their probe identifies": ["Recipe.cache", "Recipe.shared_caches"],
    "is only displayed": ["Stage.published", "Train.log_every"],
    "adds files, and is rejected by a finished stage that lacks them": [
        "Optimization.export_every",
        "Train.keep_optimizer",
    ],
    "applies only when --variant selects it": ["Recipe.variants"],
}
"""By reason, the fields that may leave every fingerprint unchanged."""
REJECTABLE_CHANGES = {
    "model.backbone.weights": "random-is-not-a-path",
    "model.spatial.weights": "random-is-not-a-path",
    "simulator.backend": "builtin" if importlib.util.find_spec("habitat_sim") else "habitat",
    "simulator.python": "/no/python",
    "stages.import.embodiment.camera.width": 32,
    "stages.import.embodiment.camera.height": 32,
    "stages.import.episodes": "episodes",
    "stages.demonstrations.expert.recovery_radius": 2.0,
    "stages.dagger.rounds": 2,
    "stages.train.resume": True,
    "stages.report.success_distance": 2.0,
}
"""Changes that these inputs cannot satisfy, so that a rejection shows that the field is not ignored."""
PASSED_TO_TRANSFORMERS = {"LanguageSizes.rms_norm_eps"}
"""Fields that no source file names, since a configuration class receives all of `model_dump()`."""

INVALID_PATHS = {"stages.rl.validation.trajectories", "stages.rl.validation.max_windows"}
"""The fields that are rejected at any value but their default."""

FIELDS = [field for field in iterate_fields(Recipe) if field.path not in INVALID_PATHS]
MODEL_FIELDS = [field for field in FIELDS if field.path.startswith("model.")]
LOSS_WEIGHT_PATHS = {"model.losses", *(f"model.prediction.{name}" for name in ("gamma", "alpha", "beta"))}
"""The model's fields that a `train` stage may change in its checkpoint."""
CAMERA = {"width": 64, "height": 48, "hfov": 90}
EMBODIMENT = {"turn": 15, "camera": CAMERA}


class Inputs:
    """Two versions of each kind of input, `first` and `second`, and a small recipe for each stage kind."""

    def __init__(self, directory):
        self.directory = directory
        self._simulators = {}
        self._fingerprints = {}
        self._model = read_fields("demo")["model"]
        for index, name in enumerate(["first", "second"]):
            self._write_inputs(directory / name, index)

    def build_fields(self, kind):
        """A recipe whose stage of `kind` is named `kind`."""
        paths = self._get_input_settings("first")
        stages = {name: {"kind": name} | settings for name, settings in paths.items()}
        stages["import"] |= {"embodiment": EMBODIMENT}
        stages["train"] |= {"lora": {}}
        stages["rl"] |= {"lora": {}, "validation": {"episodes": "episodes"}}
        fields = {"data_root": str(self.directory / "first")}
        fields["data"] = {
            "episodes": {"episodes": "episodes.json", "scenes": "scenes"},
            "other": {"episodes": "../second/episodes.json", "scenes": "scenes"},
        }
        fields["stages"] = {kind: stages[kind]}
        if kind == "train":
            second = self._get_input_settings("second")["cache"]
            sources = {key: [paths["cache"][key], second[key]] for key in second}
            fields["stages"] = {"cache": {"kind": "cache"} | sources, kind: stages[kind]}
        if kind in ("train", "cache", "export"):
            fields["model"] = self._model
        return fields

    def get_changed_input(self, path):
        """The second version of the input that the setting `path` names. None if it names no input."""
        second = self.directory / "second"
        changes = {
            f"stages.{kind}.{key}": value
            for kind, settings in self._get_input_settings("second").items()
            for key, value in settings.items()
        }
        changes |= {
            "data_root": str(second),
            "shared_caches": [str(second)],
            "data.episodes.episodes": str(second / "episodes.json"),
            "data.episodes.scenes": str(second / "scenes"),
            "data.episodes.gt": str(second / "gt.json"),
            "stages.import.annotations": [str(second / "import/annotations.json")],
            "stages.train.checkpoint": str(second / "checkpoint"),
            "stages.train.validation.trajectories": str(second / "trajectories"),
            "stages.train.validation.episodes": "other",
            "stages.rl.validation.episodes": "other",
            "stages.cache.checkpoint": str(second / "checkpoint"),
        }
        return changes.get(path)

    def compute_fingerprint(self, fields):
        """Return the last stage's fingerprint. Raises the first `InputError` of the recipe's checks."""
        key = json.dumps(fields)
        if key not in self._fingerprints:
            context = RunContext(
                validate_recipe(fields, "under test"), self.directory / "root", simulators=self._simulators
            )
            for name, stage in context.recipe.stages.items():
                job = JOBS[stage.kind].from_stage(context, name, stage)
                context.jobs[name] = job
            if context.problems:
                raise context.problems[0]
            self._fingerprints[key] = get_fingerprint(collect_fingerprint_inputs(job))
        return self._fingerprints[key]

    def _get_input_settings(self, version):
        directory = self.directory / version
        episodes = {"episodes": "episodes" if version == "first" else "other"}
        checkpoint = str(directory / "checkpoint")
        recordings = {key: str(directory / key) for key in ("trajectories", "questions")}
        return {
            "generate": {"scenes": [str(directory / "scenes/house/house.glb")]},
            "import": {"folder": str(directory / "import")},
            "questions": {"annotations": [str(directory / "qa.json")], "media": str(directory / "media")},
            "demonstrations": episodes,
            "dagger": episodes | {"checkpoint": checkpoint},
            "cache": recordings,
            "train": recordings,
            "rl": episodes | {"checkpoint": checkpoint},
            "export": {},
            "eval": episodes | {"checkpoint": checkpoint},
            "evals": episodes | {"checkpoints": [checkpoint]},
            "report": {"results": [str(directory / "result.json")]},
        }

    def _write_inputs(self, directory, index):
        shutil.copytree(
            DATA / "habitat/scenes", directory / "scenes", ignore=shutil.ignore_patterns("*.navmesh")
        )
        mesh_path = directory / "scenes/house/house.glb"
        mesh_path.write_bytes(change_minor_version(mesh_path.read_bytes(), index))
        content = load_json(DATA / "habitat/episodes.json.gz")
        content["episodes"] = content["episodes"][index : index + 2]
        for episode, language in zip(content["episodes"], ["en-US", "hi-IN"], strict=True):
            episode["instruction"]["language"] = language
        write_json(directory / "episodes.json", content)
        write_json(directory / "gt.json", load_json(DATA / "habitat/gt_r2r.json.gz"))

        card_path = shutil.copytree(DATA / "checkpoint", directory / "checkpoint") / "prospect.json"
        card = load_json(card_path)
        card["model"]["seed"] = index
        write_json(card_path, card)

        write_frames(directory / "import/images/1/rgb", generate_grey_frames(2))
        annotation = {"id": 1, "video": "images/1", "instructions": [f"Go {index}."], "actions": [-1, 1]}
        write_json(directory / "import/annotations.json", [annotation])
        for clip in "first", "second":
            write_frames(directory / "media" / clip, generate_grey_frames(2 + index))
        write_json(
            directory / "qa.json", [build_chat_row(clip, "Why?", f"{index}") for clip in ("first", "second")]
        )
        row = {"scene_id": "a", "episode_id": 1, "success": index, "spl": index, "os": index, "ne": 1.0}
        write_json(directory / "result.json", row)

        for product in "trajectories", "questions":
            write_json(directory / product / f"{product}.parquet", index)
            made_from = {"embodiment": Embodiment(camera=CAMERA).get_fingerprint_fields()}
            files = hash_files(directory / product, product)
            manifest = Manifest(
                product=product,
                fingerprint="0",
                source=None,
                made_from=made_from,
                files=files,
                result={},
                seconds=0,
            )
            Output(directory / product, manifest).write_manifest()


def change_minor_version(mesh, index):
    """An equivalent `.glb` file of the same length, whose checksum depends on `index`."""
    return mesh.replace(b'"version":"2.0"', b'"version":"2.%d"' % index, 1)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return Inputs(tmp_path_factory.mktemp("inputs"))


def select_stage_kind(path):
    """A stage kind that depends on the setting `path`."""
    section, _, rest = path.partition(".")
    if section == "stages":
        return rest.partition(".")[0]
    kinds_by_section = {
        "embodiment": "demonstrations",
        "simulator": "eval",
        "data": "eval",
        "data_root": "eval",
    }
    return kinds_by_section.get(section, "train")


def apply_change(inputs, fields, field):
    value = REJECTABLE_CHANGES.get(field.path) or inputs.get_changed_input(field.path)
    if value is None:
        value = get_changed_value(field, validate_recipe(fields, "under test"))
    return apply_overrides(fields, [f"{field.path}={json.dumps(value)}"])


@pytest.mark.parametrize("field", FIELDS, ids=lambda field: field.path)
def test_fingerprint_changed_field_differs_unless_rejected_or_declared(inputs, field):
    fields = inputs.build_fields(select_stage_kind(field.path))
    if field.path.startswith("model.spatial.vggt."):
        fields = apply_overrides(fields, ["model.spatial.encoder=vggt"])
    if field.path.startswith("stages.train.validation."):
        validation = {"episodes": "episodes", "trajectories": fields["stages"]["train"]["trajectories"]}
        fields = apply_overrides(fields, [f"stages.train.validation={json.dumps(validation)}"])
    if field.path == "stages.eval.policy":
        fields = apply_overrides(fields, ["stages.eval.checkpoint=null", "stages.eval.policy=random"])
    if field.path == "stages.train.resume":
        fields = apply_overrides(fields, [f"stages.train.checkpoint={inputs.directory}/first/checkpoint"])
    changed_fields = apply_change(inputs, fields, field)
    assert validate_recipe(changed_fields, "under test") != validate_recipe(fields, "under test")
    original_fingerprint = inputs.compute_fingerprint(fields)
    try:
        changed_fingerprint = inputs.compute_fingerprint(changed_fields)
    except InputError:
        if field.path not in REJECTABLE_CHANGES:
            raise
    else:
        is_declared = any(field.label in labels for labels in NO_EFFECT_ON_RESULTS.values())
        assert (changed_fingerprint == original_fingerprint) == is_declared


@pytest.mark.parametrize("kind", ["train", "dagger", "cache", "eval", "evals"])
def test_job_with_checkpoint_rejects_every_changed_model_field(inputs, kind):
    checkpoint = inputs.directory / "first/checkpoint"
    fields = inputs.build_fields(kind) | {"model": load_json(checkpoint / "prospect.json")["model"]}
    if kind in ("train", "cache"):
        fields = apply_overrides(
            fields, [f"stages.{name}.checkpoint={checkpoint}" for name in fields["stages"]]
        )
    original_fingerprint = inputs.compute_fingerprint(fields)
    for field in MODEL_FIELDS:
        changed_fields = apply_change(inputs, fields, field)
        if kind == "train" and field.path in LOSS_WEIGHT_PATHS:
            assert inputs.compute_fingerprint(changed_fields) != original_fingerprint
            continue
        with pytest.raises(InputError, match=f"(?s)contradicts.*{field.path}"):
            inputs.compute_fingerprint(changed_fields)


def test_recipe_fields_are_all_read_by_source():
    """A field that nothing reads still changes the fingerprint, so the first test cannot detect it."""
    paths = (path for package in PACKAGES for path in (SOURCE_ROOT / package).rglob("*.py"))
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert {field.label for field in FIELDS if field.name not in names} == PASSED_TO_TRANSFORMERS


def test_no_effect_list_names_only_existing_fields():
    declared = {label for labels in NO_EFFECT_ON_RESULTS.values() for label in labels}
    assert declared <= {field.label for field in FIELDS}
