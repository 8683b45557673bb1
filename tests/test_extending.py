"""An encoder, a loss and a dataset are each one new file."""

import importlib

import pytest
import torch

from model.agent import Agent
from model.batch import LossNormalizer
from pipelines.dagger.formats import read_folder
from prospect.embodiment import Embodiment
from tests.model.modules.test_training_model import build_conversation
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames

ENCODER = """
import torch
from model.encoders import Encoder

class Colours(torch.nn.Linear):
    def encode_frames(self, frames):
        return self(frames[:, ::10, ::10] / 255)

    def advance(self, encoded, states, run):
        return encoded.flatten(1, 2), list(states)

ENCODER = Encoder(lambda _: Colours(3, 5), torch.load, lambda _: 5, lambda *_: 0.0)
"""
LOSS = """
def loss(outputs, batch):
    return outputs.logits.logsumexp(1).square().sum() * batch.per_label
"""
MEAN_LOSS = """
def loss(outputs, batch):
    return outputs.logits.new_ones(len(batch.targets)).sum() * batch.per_label + batch.per_turn.sum()
"""
FORMAT = """
from pipelines.dagger.formats import Entry, Listing

def read(directory, embodiment):
    path = directory / "route.txt"
    if path.exists():
        return Listing([Entry("1", "route", [path.read_text()], bytes([1, 0]), 0, [])], "")
"""


@pytest.fixture
def add_plugin(tmp_path, monkeypatch):
    def write_plugin(package, name, source):
        (tmp_path / package).mkdir()
        (tmp_path / package / f"{name}.py").write_text(source)
        module = importlib.import_module(package)
        search_paths = [*module.__path__, str(tmp_path / package)]
        monkeypatch.setattr(module, "__path__", search_paths)
        monkeypatch.setattr(module.__spec__, "submodule_search_locations", search_paths)

    return write_plugin


def test_encoder_and_loss_plugins_train_save_and_load(add_plugin, tmp_path):
    add_plugin("model.encoders", "colours", ENCODER)
    add_plugin("model.losses", "z", LOSS)
    baseline, extended = (
        TinyModel(spatial={"encoder": "colours"}, losses=losses) for losses in ({}, {"z": 0.5})
    )
    baseline_losses, extended_losses = (
        model.compute_losses(
            [model.build_windows(INSTRUCTIONS[0], generate_frames(4), generate_chunks(3), generate_chunks(3))]
        )
        for model in (baseline, extended)
    )
    assert extended_losses.terms["z"] > 1
    torch.testing.assert_close(
        extended_losses.total, baseline_losses.total + 0.5 * extended_losses.terms["z"]
    )
    extended.save_checkpoint(tmp_path / "checkpoint")
    agent = Agent.load(tmp_path / "checkpoint")
    assert agent.spatial.network.weight.shape == (5, 3)
    assert agent.step([agent.start("go")], generate_frames(1))[0].chunk


def test_loss_extension_weights_give_global_means_with_questions(add_plugin):
    add_plugin("model.losses", "mean", MEAN_LOSS)
    tiny = TinyModel(losses={"mean": 1.0})
    (window,) = tiny.build_windows(
        INSTRUCTIONS[0], generate_frames(4), generate_chunks(3), generate_chunks(3)
    )
    examples = [window, build_conversation(tiny, window, 50)]
    normalizer = LossNormalizer([example.sample for example in examples])
    total = sum(
        tiny.training_model(normalizer.collate_rows([[example]])).terms["mean"] for example in examples
    )
    torch.testing.assert_close(total, torch.tensor(1 + 1 / 2))  # All labels, and navigation's fraction.


def test_dataset_format_plugin_reads_entries(add_plugin, tmp_path):
    add_plugin("pipelines.dagger.formats", "routes", FORMAT)
    (tmp_path / "route.txt").write_text("Go.")
    assert read_folder(tmp_path, Embodiment()).entries[0].instructions == ["Go."]
