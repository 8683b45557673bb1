"""The training data of real checkpoints, and its overlap with the episodes that they are evaluated on."""

import gzip
import json
import shutil

import pytest

from model.card import REQUIRED_FILES
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.lineage import DELETED_GAP, PRETRAINED_GAP, UNRECORDED_GAP, LineageResolver
from pipelines.core.outputs import locate_output
from pipelines.data.training_data import TRAINING_DATA_FILE, TrainingData
from pipelines.eval.job import EvalJob
from pipelines.eval.storage import read_stored_result
from prospect.files import read_json
from tests.pipelines.commands import read_result, run_in_process
from tests.support import load_json


def build_context(root, checkpoint="", episodes="", **fields):
    stages = {"eval": {"kind": "eval", "checkpoint": str(checkpoint), "episodes": str(episodes)}}
    return RunContext(Recipe(stages=stages, simulator={"backend": "builtin"}, **fields), root)


def count_overlap(root, checkpoint, episodes, **fields):
    """Return the seen episodes and scenes that an evaluation records before its first rollout."""
    context = build_context(root, checkpoint, episodes, **fields)
    job = EvalJob.from_stage(context, "eval", context.recipe.stages["eval"])
    job.write_metadata(root / "eval/0")
    episode_keys = [(task.episode.id, task.episode.scene) for task in job.dataset.tasks]
    counts = read_stored_result(root / "eval/0").overlap.count_overlap(episode_keys)
    return counts["episodes"], counts["scenes"]


def count_episodes(training_data):
    return len(list(training_data.iterate_episodes()))


@pytest.fixture
def legacy_root(root, tmp_path):
    """A moved root whose checkpoints have no record, as those of releases up to 0.4.0."""
    ignore = shutil.ignore_patterns(TRAINING_DATA_FILE, "latents", "mlflow*", "frames")
    directory = shutil.copytree(root, tmp_path / "legacy", ignore=ignore)
    for path in directory.glob("*/*/manifest.json"):
        path.write_text(json.dumps(load_json(path) | {"parent": None}))
    return directory


def test_overlap_unseen_split_with_reused_ids_is_zero(smoke):
    for metrics in smoke.summary["evals"].values():
        assert metrics["training_overlap"]["episodes"] == 0
        assert metrics["training_overlap"]["scenes"] == 0


@pytest.mark.integration
def test_overlap_copied_checkpoint_with_shuffled_instructions_counts_all(smoke, tmp_path):
    checkpoint = tmp_path / "copy"
    checkpoint.mkdir()
    for name in *REQUIRED_FILES, TRAINING_DATA_FILE:
        shutil.copy(smoke.get_output("train2") / name, checkpoint)
    settings = "simulator.backend=builtin", "max_steps=1", "control=shuffled", "resources.workers=1"
    evaluation = run_in_process(
        "eval", checkpoint, *settings, "--episodes", smoke.get_output("houses"), out=tmp_path / "run"
    )
    overlap = read_result(evaluation["eval"])["training_overlap"]
    assert (overlap["episodes"], overlap["scenes"]) == (32, 4)


def test_overlap_renamed_episodes_and_scenes_are_counted(smoke, tmp_path):
    episodes = load_json(smoke.get_output("houses") / "episodes.json.gz")["episodes"][:3]
    shutil.copy(smoke.get_output("houses") / "scenes" / episodes[0]["scene_id"], tmp_path / "renamed.glb")
    episodes = [
        episode | {"episode_id": f"new-{episode['episode_id']}", "scene_id": "renamed.glb"}
        for episode in episodes
    ]
    episodes[0]["instruction"] = {"instruction_text": "An instruction that was never trained on."}
    (tmp_path / "val.json.gz").write_bytes(gzip.compress(json.dumps({"episodes": episodes}).encode()))
    data = {"val": {"episodes": str(tmp_path / "val.json.gz"), "scenes": str(tmp_path)}}
    assert count_overlap(tmp_path, smoke.get_output("train2"), "val", data=data) == (2, 1)


def test_overlap_checkpoint_without_record_is_unknown(smoke, tmp_path):
    ignore = shutil.ignore_patterns(TRAINING_DATA_FILE, "manifest.json")
    checkpoint = shutil.copytree(smoke.get_output("train2"), tmp_path / "copy", ignore=ignore)
    assert count_overlap(tmp_path, checkpoint, smoke.get_output("unseen")) == (None, None)


def test_collect_training_data_with_parent_inherits_its_episodes(smoke, tmp_path):
    resolver = LineageResolver(build_context(tmp_path))
    card = build_context(tmp_path).get_card(str(smoke.get_output("train1")))
    assert count_episodes(resolver.collect_training_data(card, [], None)) == 0
    assert count_episodes(resolver.collect_training_data(card, [], smoke.get_output("train1"))) == 32
    assert count_episodes(resolver.collect_training_data(card, [smoke.get_output("dagger")], None)) > 0
    assert resolver.collect_training_data(card, [], tmp_path).gaps == [UNRECORDED_GAP]


def test_resolve_training_data_legacy_checkpoint_is_reconstructed(smoke, legacy_root):
    expected = read_json(smoke.get_output("train2") / TRAINING_DATA_FILE, TrainingData)
    checkpoint = locate_output(str(legacy_root / "train2"))
    for directory in checkpoint, checkpoint / "exports/step-10":
        assert LineageResolver(build_context(legacy_root)).resolve_training_data(directory) == expected


@pytest.mark.parametrize(("stage", "gap"), [("dagger", DELETED_GAP), ("train1", UNRECORDED_GAP)])
def test_resolve_training_data_deleted_input_reports_gap(legacy_root, stage, gap):
    shutil.rmtree(legacy_root / stage)
    training_data = LineageResolver(build_context(legacy_root)).resolve_training_data(
        locate_output(str(legacy_root / "train2"))
    )
    assert training_data.gaps == [gap]
    assert count_episodes(training_data) == 32


def test_resolve_training_data_changed_scenes_are_not_identified(legacy_root):
    first, second, *_ = sorted(legacy_root.glob("houses/*/scenes/houses/*.glb"))
    shutil.copy(first, second)
    training_data = LineageResolver(build_context(legacy_root)).resolve_training_data(
        locate_output(str(legacy_root / "train1"))
    )
    assert [scene.mesh_checksum for scene, _ in training_data.scenes] == [None]


@pytest.mark.integration
def test_overlap_imported_trajectories_count_and_pretrained_backbone_is_gap(paper, lab, tmp_path):
    files = {"episodes": "datasets/scalevln/scalevln_subset_150k.json.gz", "scenes": "scene_datasets"}
    assert count_overlap(tmp_path, paper["train2"], "val", data={"val": files}, data_root=str(lab[0])) == (
        3,
        1,
    )
    overlap = read_result(paper["r2r_unseen"])["training_overlap"]
    assert (overlap["episodes"], overlap["episodes_found"], overlap["gaps"]) == (None, 0, [PRETRAINED_GAP])
