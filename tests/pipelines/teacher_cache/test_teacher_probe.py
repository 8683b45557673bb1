"""The teacher cache is used only while the current code reproduces its latents."""

import shutil

import pyarrow as pa
import pytest
import torch

from infra.storage.tables import write_table
from model.config import ModelConfig
from model.encoders.cut3r.network import Cut3r
from model.modules.vision import VisionEncoder
from pipelines.config.recipe import Recipe
from pipelines.core.context import ReusePolicy, RunContext
from pipelines.core.outputs import Manifest, Output, hash_files
from pipelines.data.frame_datasets import store_rows
from pipelines.teacher_cache import directories
from pipelines.teacher_cache.directories import resolve_cache_directories, save_markers, write_probe
from pipelines.teacher_cache.job import CacheJob
from pipelines.teacher_cache.latents import TeacherCacheWorker
from pipelines.train.job import TrainJob
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.images import encode_image
from tests.model.tiny import build_config, generate_frames

STALE_MESSAGE = "teachers' code has changed.*--stale redo"


class Workspace:
    """A root with two outputs of one trajectory each."""

    def __init__(self, root, precision="float32"):
        self.root = root
        # A recipe rejects the tiny model's VGGT sizes, which CUT3R does not read.
        fields = build_config(precision=precision).model_dump(exclude={"spatial": {"vggt"}})
        self.model = ModelConfig.model_validate(fields)
        self.directory = root / "latents" / self.model.hash_teacher_identity()
        self.keys = []
        self.outputs = [self._write_output(seed) for seed in range(2)]

    def fill_cache(self, index, has_probe, directory=None):
        """Without a probe, this writes what releases up to 0.4.0 wrote."""
        directory = directory or self.directory
        if has_probe:
            write_probe(self.model, directory, "cpu")
        worker = TeacherCacheWorker.load(self.model, [self.outputs[index].directory], directory, "cpu")
        worker([self.keys[index]])

    def build_context(self, stale=None, **fields):
        trajectories = [str(self.outputs[0].directory)]
        stages = {kind: {"kind": kind, "trajectories": trajectories} for kind in ("cache", "train")}
        recipe = Recipe(model=self.model, stages=stages, **fields)
        return RunContext(recipe, self.root, reuse_policy=ReusePolicy(stale))

    def resolve_directories(self, stale=None, **fields):
        return resolve_cache_directories(self.build_context(stale, **fields), self.model, self.outputs)

    def _write_output(self, seed):
        directory = self.root / f"trajectories{seed}"
        images = [encode_image(frame, "png") for frame in generate_frames(4, seed)]
        schema = pa.schema({"usable": pa.bool_(), "frames": pa.string()})
        table = store_rows(directory, schema, [({"usable": True}, images)])
        write_table(directory / "trajectories.parquet", table)
        self.keys += table["frames"].to_pylist()
        manifest = Manifest(
            product="trajectories",
            fingerprint=str(seed),
            source=None,
            made_from={"embodiment": Embodiment().get_fingerprint_fields()},
            files=hash_files(directory, "trajectories"),
            result={},
            seconds=0,
        )
        output = Output(directory, manifest)
        output.write_manifest()
        return output


@pytest.fixture
def edit_source(monkeypatch):
    """Changes the digest of the teachers' source, and applies `transform` to the result of a method."""

    def apply_edit(owner=Cut3r, name="advance", transform=lambda result: result):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: transform(method(*arguments)))
        monkeypatch.setattr(directories, "SOURCES", (*directories.SOURCES, "pipelines/core/job.py"))

    return apply_edit


def scale_features(factor):
    return lambda result: (result[0] * factor, result[1])


EDITS = {
    "spatial features": (Cut3r, "advance", scale_features(1.5)),
    "spatial state": (Cut3r, "advance", lambda result: (result[0], [None] * len(result[1]))),
    "spatial width": (Cut3r, "advance", lambda result: (result[0][..., :8], result[1])),
    "semantic features": (VisionEncoder, "forward", torch.neg),
}


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_resolve_rejects_changed_teachers(tmp_path, edit_source, edit, has_probe):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(0, has_probe)
    edit_source(*EDITS[edit])
    for stale in None, "keep":
        with pytest.raises(InputError, match=STALE_MESSAGE):
            workspace.resolve_directories(stale)


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_resolve_keeps_cache_after_equivalent_edit(tmp_path, edit_source, precision, has_probe):
    workspace = Workspace(tmp_path, precision)
    workspace.fill_cache(0, has_probe)
    edit_source(transform=scale_features(1 + 2**-11))  # The rounding error of TF32.
    paths = set(tmp_path.rglob("*"))
    assert workspace.resolve_directories() == workspace.resolve_directories("redo") == [workspace.directory]
    assert set(tmp_path.rglob("*")) == paths


def test_probe_detects_change_below_bfloat16_tolerance(tmp_path, edit_source):
    workspace = Workspace(tmp_path, "bfloat16")
    workspace.fill_cache(0, has_probe=True)
    edit_source(transform=scale_features(1.01))
    with pytest.raises(InputError, match=STALE_MESSAGE):
        workspace.resolve_directories()


@pytest.mark.parametrize("has_probe", [True, False])
@pytest.mark.integration
def test_resolve_redo_starts_sibling_that_later_runs_use(tmp_path, edit_source, monkeypatch, has_probe):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(0, has_probe)
    old_files = {path: path.read_bytes() for path in workspace.directory.iterdir()}
    edit_source(*EDITS["spatial features"])
    (new_directory,) = workspace.resolve_directories("redo")
    assert new_directory.parent == workspace.directory.parent
    assert not new_directory.exists()
    workspace.fill_cache(0, True, new_directory)
    assert workspace.resolve_directories() == [new_directory]
    assert {path: path.read_bytes() for path in workspace.directory.iterdir()} == old_files
    monkeypatch.undo()
    assert workspace.resolve_directories() == [workspace.directory]


def test_resolve_checks_each_output_of_cache_without_probe(tmp_path, edit_source):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(1, has_probe=False)
    edit_source(*EDITS["spatial features"])
    workspace.fill_cache(0, has_probe=False)
    with pytest.raises(InputError, match=STALE_MESSAGE):
        workspace.resolve_directories()


def test_resolve_never_reads_or_writes_stale_shared_cache(tmp_path, edit_source):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(0, has_probe=True)
    fields = {"cache": str(tmp_path / "own"), "shared_caches": [str(tmp_path / "latents")]}
    private_directory = tmp_path / "own" / workspace.directory.name
    assert workspace.resolve_directories(**fields) == [private_directory, workspace.directory]
    edit_source(*EDITS["spatial features"])
    with pytest.raises(InputError, match=STALE_MESSAGE):
        workspace.resolve_directories(**fields)
    assert workspace.resolve_directories("redo", **fields) == [private_directory]


@pytest.mark.parametrize("has_probe", [True, False])
def test_saved_marker_skips_loading_teachers(tmp_path, edit_source, monkeypatch, has_probe):
    workspace = Workspace(tmp_path / "root")
    workspace.fill_cache(0, has_probe)
    edit_source()
    workspace.resolve_directories()
    save_markers(workspace.directory.parent)
    cache_copy = shutil.copytree(workspace.directory.parent, tmp_path / "copy")
    monkeypatch.delattr(Cut3r, "advance")  # Running the teachers would now fail.
    assert workspace.resolve_directories(cache=str(cache_copy)) == [cache_copy / workspace.directory.name]


@pytest.mark.parametrize(("stale", "message"), [(None, STALE_MESSAGE), ("redo", "lacks these teachers'")])
def test_train_rejects_latents_of_changed_teachers(tmp_path, edit_source, stale, message):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(0, has_probe=False)
    edit_source(*EDITS["spatial features"])
    context = workspace.build_context(stale)
    with pytest.raises(InputError, match=message):
        TrainJob.from_stage(context, "train", context.recipe.stages["train"])


def test_finished_cache_stage_is_incomplete_after_redo(tmp_path, edit_source):
    workspace = Workspace(tmp_path)
    workspace.fill_cache(0, has_probe=True)
    context = workspace.build_context("redo")
    job = CacheJob.from_stage(context, "cache", context.recipe.stages["cache"])
    assert job.is_output_complete(workspace.outputs[0])
    edit_source(*EDITS["spatial features"])
    assert not job.is_output_complete(workspace.outputs[0])


def test_run_stores_probe_in_new_cache(root):
    (directory,) = (root / "latents").iterdir()
    assert len(list(directory.glob("probe.*.safetensors"))) == 1
    assert len(list(directory.glob("verified-*"))) == 1
