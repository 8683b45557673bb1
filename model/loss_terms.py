"""Loads the loss terms of a training stage, and guards the calls into their plugins."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from model.batch import Batch, Labels
from model.config import ModelConfig
from model.loss_config import LOSSES, LossConfig, merge_loss_configs
from model.losses import Loss, Outputs
from model.trajectory import Trajectory
from prospect.errors import InputError
from prospect.settings import derive_seed

PREDICTED_MODALITIES = {"semantic": "2d", "spatial": "3d"}
"""The entry of `prediction.targets` that each prediction loss needs."""


class FunctionLoss(Loss):
    """Adapts a function `loss(outputs, batch)`."""

    def __init__(self, function: Callable[[Outputs, Batch], Tensor]) -> None:
        super().__init__()
        self._function = function

    def compute_term(self, outputs: Outputs, batch: Batch, head_output: Tensor, labels: Labels) -> Tensor:
        return self._function(outputs, batch)


@dataclass(frozen=True)
class LossTerm:
    """A loss with the name and the weight that a stage gives it."""

    name: str
    weight: float
    loss: Loss

    @property
    def head_name(self) -> str:
        """The name of the head's module, which is part of the keys in a checkpoint."""
        return "loss_" + re.sub(r"\W", "_", self.name)

    @property
    def has_labels(self) -> bool:
        """Whether the loss computes labels from trajectories."""
        return type(self.loss).compute_labels is not Loss.compute_labels

    def build_head(self, config: ModelConfig) -> nn.Module | None:
        """Return the head at `config.precision`, if any. Its weights depend on `config.seed` and `name`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(config.seed, self.head_name))
            head = self.loss.build_head(config)
        if head is None:
            return None
        unsupported_names = sorted(head.state_dict().keys() - dict(head.named_parameters()))
        if unsupported_names:
            raise InputError(
                f"The head of the loss {self.name!r} cannot be stored: {unsupported_names[0]} is a buffer or "
                "a tied parameter. Register constants with persistent=False, and use LayerNorm for BatchNorm."
            )
        return head.to(getattr(torch, config.precision))

    def compute_labels(self, trajectory: Trajectory) -> Tensor | None:
        """Return the float32 labels, [turn_count, *label_shape], or None. May raise `MissingFieldError`."""
        values = self.loss.compute_labels(trajectory)
        if values is None:
            return None
        labels = np.asarray(values).astype(np.float32)
        expected_shape = trajectory.turn_count, *self.loss.label_shape
        if labels.shape != expected_shape:
            raise InputError(
                f"compute_labels of the loss {self.name!r} returned the shape {list(labels.shape)}, but "
                f"[turn_count, *label_shape] is {list(expected_shape)}."
            )
        return torch.from_numpy(labels)

    def compute_value(self, outputs: Outputs, batch: Batch, head: nn.Module | None) -> Tensor:
        """Return the unweighted scalar term of `batch`."""
        labels = batch.labels.get(self.name)
        if labels is None:
            values = batch.per_turn.new_zeros(len(batch.per_turn), *self.loss.label_shape)
            labels = Labels(values, torch.zeros_like(batch.per_turn))
        if head is None:
            return self.loss.compute_term(outputs, batch, batch.per_turn.new_empty(0), labels)
        head_output = self.loss.run_head(head, outputs, batch).float()
        # ZeRO needs the head's gradients on every rank, even if the plugin ignores a batch without labels.
        return self.loss.compute_term(outputs, batch, head_output, labels) + 0 * head_output.sum()


def load_loss_terms(config: ModelConfig, stage_losses: Mapping[str, LossConfig]) -> dict[str, LossTerm]:
    """Return the terms of a stage that trains the model `config` with `stage_losses`, by name.

    Raises `InputError` if a plugin cannot be loaded or its settings are invalid.
    """
    terms: dict[str, LossTerm] = {}
    for name, loss_config in merge_loss_configs(config, stage_losses).items():
        modality = PREDICTED_MODALITIES.get(loss_config.plugin or name)
        if modality and modality not in config.prediction.modalities:
            raise InputError(f"losses.{name} needs model.prediction.targets to include {modality}.")
        term = LossTerm(name, loss_config.weight, load_loss(name, loss_config))
        if any(term.head_name == other.head_name for other in terms.values()):
            raise InputError(f"losses.{name} differs from another term only in punctuation. Rename it.")
        terms[name] = term
    return terms


def load_loss(name: str, loss_config: LossConfig) -> Loss:
    """Import and instantiate the loss of the term `name`. Raises `InputError` if that fails."""
    plugin_name = loss_config.plugin or name
    plugin = LOSSES.load(plugin_name)
    settings = LOSSES.parse_settings(plugin_name, loss_config.settings)
    if isinstance(plugin, type) and issubclass(plugin, Loss) and not inspect.isabstract(plugin):
        return plugin(settings)
    if isinstance(plugin, type) or not callable(plugin) or settings is not None:
        raise InputError(
            f"The loss {plugin_name} must be a function loss(outputs, batch) without settings, or a subclass "
            "of model.losses.Loss that defines compute_term."
        )
    return FunctionLoss(plugin)
