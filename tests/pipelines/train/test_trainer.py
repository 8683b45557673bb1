"""`Trainer` under DeepSpeed, without Ray. One gloo group of each size runs all of the configurations."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from benchmarks.ranks import run_on_ranks
from model.loading.checkpoint import Checkpoint
from model.modules.training_model import TrainingModel
from pipelines.config.stages.train import Lora
from pipelines.core.curves import read_curves
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.lora import add_adapters, merge_adapters
from pipelines.train.spec import NonFiniteLossError
from tests.model.tiny import TinyModel
from tests.pipelines.commands import assert_same_weights, read_weights
from tests.pipelines.train.synthetic_spec import (
    build_spec,
    build_trainer,
    run_attempt,
    train_and_export,
    write_snapshot,
)

SETTINGS = {
    "steps": 6,
    "windows": 5,
    "learning_rate": 1e-3,
    "vision_learning_rate": 2e-4,
    "warmup": 0.3,
    "colour_jitter": 0.2,
    "max_gradient_norm": 0.5,
}
LR_MULTIPLIERS = [0.5, 1, 1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4]
LOW_MEMORY_SETTINGS = {"offload_optimizer": True, "activation_checkpointing": True}
TWO_RANK_SETTINGS = {
    "zero-2": {"zero": 2},
    "zero-3": {"zero": 3, **LOW_MEMORY_SETTINGS},
    "lora": {"lora": {"rank": 2}, "vision_learning_rate": 0, **LOW_MEMORY_SETTINGS},
}
SNAPSHOT_STEP = 2


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    tiny = TinyModel()
    tiny.save_checkpoint(directory / "start")
    return build_spec(directory, tiny.config, directory / "start", (2, 3, 10, 2, 3, 4), **SETTINGS)


def train_on_two_ranks(spec):
    """Export each configuration. Return a snapshot, and the error from a learning rate that diverges."""
    for name, settings in TWO_RANK_SETTINGS.items():
        trainer = build_trainer(spec, **settings)
        for _ in trainer.iterate_updates():
            if name == "zero-2" and trainer.step == SNAPSHOT_STEP:
                snapshot = write_snapshot(trainer, spec.output_directory / "snapshots")
        trainer.export_checkpoint(spec.output_directory / name)
    try:
        list(build_trainer(spec, learning_rate=1e30).iterate_updates())
    except NonFiniteLossError as error:
        return snapshot, str(error)
    return snapshot, None


def train_on_one_rank(spec, snapshot):
    """Export an uninterrupted run and one that resumes `snapshot`. Return the latter's number of updates."""
    stage = spec.stage.copy_with_overrides({"zero": 1, "row_tokens": 4096})
    run_attempt(dataclasses.replace(spec, stage=stage, output_directory=spec.output_directory / "one-rank"))
    resumed = build_trainer(spec)
    resumed.restore_snapshot(snapshot)
    return train_and_export(resumed, spec.output_directory / "resumed")


@pytest.fixture(scope="module")
def two_rank_results(spec):
    return run_on_ranks(2, train_on_two_ranks, spec)


@pytest.fixture(scope="module")
def resumed_update_count(spec, two_rank_results):
    snapshot, _ = two_rank_results[0]
    return run_on_ranks(1, train_on_one_rank, spec, snapshot)[0]


@pytest.fixture(scope="module")
def read_export(spec, resumed_update_count):
    """A function that returns the exported weights of a configuration, after both groups have run."""
    return lambda name: read_weights(spec.output_directory / name)


def test_trainer_on_one_rank_matches_plain_torch_loop(spec, read_export):
    checkpoint = Checkpoint.open(spec.start)
    loader = TrainingDataLoader.open(spec)
    model = TrainingModel(spec.card.model, checkpoint.load_policy(), checkpoint.load_predictors())
    other_group = {"params": []}
    vision_group = {"params": []}
    for name, parameter in model.named_parameters():
        group = vision_group if name.startswith("policy.vision.") else other_group
        group["params"].append(parameter)
    adam = torch.optim.AdamW([other_group, vision_group], weight_decay=0)
    gradient_norms = []
    for step, lr_multiplier in enumerate(LR_MULTIPLIERS):
        adam.param_groups[0]["lr"] = 1e-3 * lr_multiplier
        adam.param_groups[1]["lr"] = 2e-4 * lr_multiplier
        adam.zero_grad()
        sum(model(batch).total for batch in loader.load_batches(step, 0, 1)).backward()
        gradient_norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        adam.step()
    logged_norms = [value for _, value in read_curves(spec.output_directory / "one-rank")["gradient_norm"]]
    assert logged_norms == pytest.approx(gradient_norms, rel=1e-3)
    actual = read_export("one-rank")
    assert_same_weights(actual, model.state_dict())
    for name, initial in read_weights(spec.start).items():
        if name.startswith("policy.") and "bias" not in name:
            assert not torch.equal(actual[name], initial), name


@pytest.mark.parametrize("name", ["zero-2", "zero-3"])
def test_trainer_on_two_ranks_matches_one_rank(read_export, name):
    """With five windows in five rows, one rank runs a padding micro-batch in every step."""
    assert_same_weights(read_export(name), read_export("one-rank"))


def test_trainer_resumed_at_other_world_size_matches_uninterrupted_run(read_export, resumed_update_count):
    assert resumed_update_count == SETTINGS["steps"] - SNAPSHOT_STEP
    assert_same_weights(read_export("resumed"), read_export("one-rank"))


def test_trainer_with_non_finite_loss_raises_same_error_on_all_ranks(two_rank_results):
    (message,) = {message for _, message in two_rank_results}
    assert "Lower `learning_rate`" in message


def test_export_with_lora_has_plain_weights_with_low_rank_changes(spec, read_export):
    actual = read_export("lora")
    initial = read_weights(spec.start)
    assert actual.keys() == initial.keys()
    for name in initial:
        if name.startswith("policy.language") and name.endswith("_proj.weight"):
            assert 1 <= torch.linalg.matrix_rank(actual[name] - initial[name], atol=1e-6) <= 2
        elif name.startswith(("policy.language", "policy.vision")):
            assert torch.equal(actual[name], initial[name])
    assert not torch.equal(actual["policy.projector.fc1.weight"], initial["policy.projector.fc1.weight"])


def test_merge_adapters_preserves_logits(spec):
    adapted = Checkpoint.open(spec.start).load_policy()
    merged = Checkpoint.open(spec.start).load_policy()
    lora = Lora(rank=2, alpha=5)
    add_adapters(adapted.language, lora, seed=0)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    weights = adapted.state_dict()
    merged.load_state_dict(dict(merge_adapters(weights, weights.__getitem__, lora)))
    tokens = torch.arange(12)[None]
    assert_close(merged.language(tokens).logits, adapted.language(tokens).logits, atol=1e-4, rtol=0)
