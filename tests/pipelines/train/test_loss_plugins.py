"""Losses with heads and labels, on stored trajectories and under DeepSpeed, without Ray."""

import dataclasses
import shutil

import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from benchmarks.ranks import run_on_ranks
from infra.storage.tables import read_table, write_table
from model.agent import Agent
from model.loading.checkpoint import Checkpoint
from model.loss_config import LossConfig
from model.loss_terms import load_loss_terms
from model.modules.training_model import TrainingModel
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.validation import Validation
from pipelines.dagger.trajectories import SCHEMA, TABLE_FILE
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.loss_checks import check_labels, check_losses
from pipelines.train.spec import ValidationSpec
from prospect.errors import InputError
from tests.model.loss_plugins import configure_loss
from tests.model.tiny import TinyModel, build_config, generate_frames
from tests.pipelines.commands import assert_same_weights, read_weights
from tests.pipelines.train.synthetic_spec import build_spec, build_trainer, train_and_export, write_snapshot

LOSSES = {"progress": configure_loss("ProgressLoss"), "displacement": configure_loss("DisplacementLoss")}
LORA = {"lora": {"rank": 2}, "vision_learning_rate": 0}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Its second input is a copy of the first without poses and without a `goal_distances` column."""
    directory = tmp_path_factory.mktemp("losses")
    tiny = TinyModel()
    tiny.save_checkpoint(directory / "start")
    spec = build_spec(directory, tiny.config, directory / "start", (2, 10), steps=3, windows=3, losses=LOSSES)
    (recorded,) = spec.trajectories
    imported = shutil.copytree(recorded, directory / "imported")
    table = read_table(recorded / TABLE_FILE)
    write_table(imported / TABLE_FILE, table.drop_columns("goal_distances"))
    rows = table.to_pylist()
    for row in rows:
        row["goal_distances"] = list(range(row["turns"], -1, -1))
        row["poses"] = [[index**2, 0, 0, 0] for index in range(4 * row["turns"] + 1)]
    write_table(recorded / TABLE_FILE, pa.Table.from_pylist(rows, SCHEMA))
    return dataclasses.replace(spec, trajectories=[recorded, imported])


def test_loader_labels_turns_of_recorded_windows_only(spec):
    loader = TrainingDataLoader.open(spec)
    labels = [loader.read(loader.select_sample(position)).labels for position in range(loader.window_count)]
    assert labels.count({}) == 3
    progress = sorted(window["progress"].tolist() for window in labels if window)
    assert_close(progress, [[turn / 10 for turn in range(8)], [0.0, 0.5], [0.8, 0.9]])
    assert [[36**2 - 32**2, 0, 0], [40**2 - 36**2, 0, 0]] in [
        window["displacement"].tolist() for window in labels if window
    ]


def test_check_labels_warns_of_one_unlabelled_input_and_rejects_all(spec, caplog):
    check_labels(spec)
    assert "imported: no `goal_distances` are stored" in caplog.text
    assert "imported: no `poses` are stored" in caplog.text
    with pytest.raises(InputError, match="No trajectory has labels for the loss 'progress'"):
        check_labels(dataclasses.replace(spec, trajectories=spec.trajectories[1:]))


def test_check_labels_rejects_selection_by_loss_without_validation_labels(spec):
    settings = Validation(trajectories=["imported"], metric="loss_progress")
    validation = ValidationSpec(settings, spec.trajectories[1:], [], SimulatorSettings())
    with pytest.raises(InputError, match="loss_progress is always 0"):
        check_labels(dataclasses.replace(spec, validation=validation))


def test_check_losses_requires_inherited_plugin_unless_removed():
    config = build_config(losses={"uninstalled": 1})
    with pytest.raises(InputError, match=r"set losses\.uninstalled=0"):
        check_losses(config, {})
    check_losses(config, {"uninstalled": LossConfig(weight=0)})
    with pytest.raises(InputError, match="there is no 'spatail'"):
        check_losses(build_config(), {"spatail": LossConfig(weight=0)})


def train_and_continue(spec):
    """With three windows in three rows, one of two ranks runs a padding micro-batch in every step."""
    directory = spec.output_directory
    train_and_export(build_trainer(spec, zero=2), directory / "zero-2")
    later_spec = dataclasses.replace(spec, start=directory / "zero-2")
    build_trainer(later_spec, zero=3).export_checkpoint(directory / "continued")


def train_other_configurations(spec):
    directory = spec.output_directory
    trainer = build_trainer(spec, zero=3)
    for _ in trainer.iterate_updates():
        if trainer.step == 1:
            snapshot = write_snapshot(trainer, directory / "snapshots")
    trainer.export_checkpoint(directory / "zero-3")
    resumed = build_trainer(spec)
    resumed.restore_snapshot(snapshot)
    train_and_export(resumed, directory / "resumed")
    for name, settings in {"zero-1": {"zero": 1}, "lora-2": LORA, "lora-3": LORA | {"zero": 3}}.items():
        train_and_export(build_trainer(spec, **settings), directory / name)
    later_spec = dataclasses.replace(spec, start=directory / "zero-3")
    train_and_export(build_trainer(later_spec, losses=None), directory / "without-loss")


@pytest.fixture(scope="module")
def checkpoint_directory(spec):
    run_on_ranks(2, train_and_continue, spec)
    return spec.output_directory / "zero-2"


@pytest.fixture(scope="module")
def read_export(spec):
    run_on_ranks(2, train_other_configurations, spec)
    return lambda name: read_weights(spec.output_directory / name)


@pytest.fixture(scope="module")
def expected_weights(spec):
    """The result of a plain torch loop on one process."""
    checkpoint = Checkpoint.open(spec.start)
    config = spec.card.model
    terms = load_loss_terms(config, spec.stage.losses)
    model = TrainingModel(config, checkpoint.load_policy(), checkpoint.load_predictors(), terms)
    loader = TrainingDataLoader.open(spec)
    adam = torch.optim.AdamW([{"params": [parameter]} for parameter in model.parameters()], weight_decay=0)
    for step in range(spec.steps):
        for group, (name, _) in zip(adam.param_groups, model.named_parameters(), strict=True):
            is_vision = name.startswith("policy.vision.")
            peak_learning_rate = spec.stage.vision_learning_rate if is_vision else spec.stage.learning_rate
            group["lr"] = peak_learning_rate * spec.get_lr_multiplier(step)
        adam.zero_grad()
        sum(model(batch).total for batch in loader.load_batches(step, 0, 1)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), spec.stage.max_gradient_norm)
        adam.step()
    return {
        name.replace("heads.", "predictors.heads."): weight for name, weight in model.state_dict().items()
    }


@pytest.mark.integration
def test_head_on_two_ranks_matches_plain_torch_loop(checkpoint_directory, expected_weights):
    assert_same_weights(read_weights(checkpoint_directory), expected_weights)


@pytest.mark.long
@pytest.mark.parametrize("name", ["zero-1", "zero-3", "resumed"])
def test_head_in_other_configurations_matches_plain_torch_loop(read_export, expected_weights, name):
    assert_same_weights(read_export(name), expected_weights)


@pytest.mark.long
def test_head_trains_with_lora(spec, read_export):
    weights = read_export("lora-3")
    assert_same_weights(weights, read_export("lora-2"))
    config = spec.card.model
    initial_head = load_loss_terms(config, spec.stage.losses)["progress"].build_head(config)
    for name, initial in initial_head.named_parameters(prefix="predictors.heads.loss_progress"):
        assert not torch.equal(weights[name], initial)


@pytest.mark.integration
def test_later_stage_with_same_loss_starts_from_stored_head(spec, checkpoint_directory):
    continued = read_weights(spec.output_directory / "continued")
    assert_close(continued, read_weights(checkpoint_directory), rtol=0, atol=0)


@pytest.mark.long
def test_later_stage_without_loss_drops_head(spec, read_export):
    assert read_export("without-loss").keys() == read_weights(spec.start).keys()


@pytest.mark.integration
def test_checkpoint_with_head_runs_without_naming_its_plugin(checkpoint_directory):
    assert "loss_plugins" not in (checkpoint_directory / "prospect.json").read_text()
    agent = Agent.load(checkpoint_directory)
    assert agent.step([agent.start("go")], generate_frames(1))[0].chunk
