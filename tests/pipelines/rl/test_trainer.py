"""`RlTrainer` under DeepSpeed, without Ray. One gloo group of each size runs all of the configurations."""

import dataclasses

import pytest
import torch

from benchmarks.ranks import run_on_ranks
from pipelines.core.curves import read_history
from prospect.errors import ProspectError
from tests.model.tiny import TinyModel
from tests.pipelines.commands import assert_same_weights, read_weights
from tests.pipelines.rl.tiny_rl import build_spec
from tests.pipelines.train.synthetic_spec import write_snapshot

pytestmark = pytest.mark.integration

ALL_TERMS = {"latent_loss": True, "kl_weight": 0.1, "entropy_weight": 0.01, "vision_learning_rate": 1e-4}
ALL_TERMS |= {"learning_rate": 1e-4, "steps": 2, "minibatches": 3, "row_tokens": 1}
LORA = {"lora": {"rank": 2}, "minibatches": 1, "learning_rate": 1e-2, "steps": 2}
CONSTANT_REWARD = {"rewards": {"success": 1}, "success_distance": 1e-3, "max_steps": 4, "oversampling": 2.5}
ONE_RANK_SETTINGS = {
    "uninterrupted": {"passes": 2},
    "all terms": ALL_TERMS | {"zero": 1, "row_tokens": 4096},
    "skipped": CONSTANT_REWARD | {"steps": 1},
}
TWO_RANK_SETTINGS = {
    "zero-2": ALL_TERMS | {"zero": 2},
    "zero-3": ALL_TERMS | {"zero": 3, "activation_checkpointing": True},
    "lora": LORA | {"zero": 3},
}


def run_attempt(spec, snapshot=None):
    """Train and export as a worker does. Return the snapshot of step 1."""
    from pipelines.rl.trainer import RlTrainer  # Only the ranks import DeepSpeed.
    from pipelines.train.monitor import TrainingMonitor

    trainer = RlTrainer.from_spec(spec, torch.device("cpu"))
    if snapshot:
        trainer.restore_snapshot(snapshot)
    monitor = TrainingMonitor.open(spec, trainer.model, trainer.prompt_builder, trainer.step)
    for metrics in trainer.iterate_updates():
        monitor.record_step(trainer.step, metrics)
        if trainer.step == 1:
            monitor.prepare_snapshot(trainer.step)
            snapshot = write_snapshot(trainer, spec.output_directory / "snapshots")
    trainer.export_checkpoint(spec.output_directory)
    return snapshot


def train_on_two_ranks(specs):
    for name in TWO_RANK_SETTINGS:
        run_attempt(specs[name])


def train_on_one_rank(specs):
    """Run each configuration, and resume one. Return the error of a stage that only skips its updates."""
    snapshots = {name: run_attempt(specs[name]) for name in ONE_RANK_SETTINGS}
    spec = specs["uninterrupted"]
    resumed_directory = spec.output_directory.with_name("resumed")
    resumed_directory.mkdir()
    (resumed_directory / "curves.jsonl").write_bytes((spec.output_directory / "curves.jsonl").read_bytes())
    run_attempt(dataclasses.replace(spec, output_directory=resumed_directory), snapshots["uninterrupted"])
    spec = specs["skipped"]
    stage = spec.stage.copy_with_overrides({"max_skipped_steps": 2})
    try:
        run_attempt(dataclasses.replace(spec, stage=stage, steps=5), snapshots["skipped"])
    except ProspectError as error:
        return str(error)
    return None


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("rl")


@pytest.fixture(scope="module", autouse=True)
def skipped_error(directory):
    """Runs every configuration into its subdirectory of `directory`."""
    tiny = TinyModel(window=2)
    tiny.save_checkpoint(directory / "start")
    specs = {
        name: build_spec(tiny.config, directory / "start", directory / name, **settings)
        for name, settings in (ONE_RANK_SETTINGS | TWO_RANK_SETTINGS).items()
    }
    run_on_ranks(2, train_on_two_ranks, specs)
    return run_on_ranks(1, train_on_one_rank, specs)[0]


def list_values(output_directory, name):
    return [metrics[name] for metrics in read_history(output_directory).values()]


def test_trainer_resumed_from_snapshot_equals_uninterrupted_run_exactly(directory):
    expected = read_weights(directory / "uninterrupted")
    torch.testing.assert_close(read_weights(directory / "resumed"), expected, atol=0, rtol=0)
    for name in "reward", "loss", "entropy", "clip_fraction":
        assert list_values(directory / "resumed", name) == list_values(directory / "uninterrupted", name)
    assert list_values(directory / "resumed", "optimizer_steps") == [4, 4, 4]


def test_trainer_by_default_changes_only_the_policy_outside_its_vision_encoder(directory):
    initial = read_weights(directory / "start")
    for name, weight in read_weights(directory / "uninterrupted").items():
        is_frozen = name.startswith(("predictors.", "policy.vision."))
        assert torch.equal(weight, initial[name]) == is_frozen or "bias" in name, name


@pytest.mark.parametrize("name", ["zero-2", "zero-3"])
def test_trainer_on_two_ranks_matches_one_rank(directory, name):
    """Each optimizer step has one group, so the other rank runs only padding."""
    assert_same_weights(read_weights(directory / name), read_weights(directory / "all terms"))
    for metric in "reward", "entropy", "loss", "loss_2d", "loss_3d", "kl", "gradient_norm":
        expected = list_values(directory / "all terms", metric)
        assert list_values(directory / name, metric) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_trainer_with_latent_loss_and_kl_trains_predictors_and_keeps_the_reference_frozen(directory):
    name = "predictors.spatial.head.weight"
    assert not torch.equal(
        read_weights(directory / "all terms")[name], read_weights(directory / "start")[name]
    )
    first_kl, second_kl = list_values(directory / "all terms", "kl")
    assert 0 < first_kl < second_kl


def test_trainer_with_lora_rolls_out_with_the_updated_adapters(directory):
    """With one optimizer step in an update, the ratio is 1 only if the rollouts had the live weights."""
    assert max(list_values(directory / "lora", "kl_old")) < 1e-8
    name = "policy.language.model.layers.0.mlp.up_proj.weight"
    change = read_weights(directory / "lora")[name] - read_weights(directory / "start")[name]
    assert 1 <= torch.linalg.matrix_rank(change, atol=1e-5) <= 2
    assert change.abs().max() > 1e-2


def test_trainer_with_equal_rewards_resamples_up_to_the_limit_and_then_fails(directory, skipped_error):
    (metrics,) = read_history(directory / "skipped").values()
    assert (metrics["rollouts"], metrics["dropped_group_share"], metrics["optimizer_steps"]) == (7 * 4, 1, 0)
    torch.testing.assert_close(
        read_weights(directory / "skipped"), read_weights(directory / "start"), atol=0, rtol=0
    )
    assert "In step 2, the rewards within every group were equal, at a success rate of 0%" in skipped_error
