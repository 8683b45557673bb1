"""The settings of a training stage's loss terms. This module does not import torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue

from model.config import ModelConfig
from prospect.plugins import IMPORT_PATH, PluginKind, WeightedTerm

LOSSES = PluginKind("loss", "model.losses", "prospect.losses", "loss")
RESERVED_NAMES = "nav", "2d", "3d"
"""The paper's terms are logged under these names."""


class LossConfig(WeightedTerm):
    """One term of the loss. A number is shorthand for a term that has only a `weight`."""

    weight: float
    """Weight of the term in the total loss. Zero removes a term that is not one of the paper's."""
    plugin: str | None = None
    """Entry point or import path (`module:name`) of the loss. By default, the term's name."""
    settings: dict[str, JsonValue] = {}
    """Values for the settings class of the loss."""


def _validate_plugins(losses: dict[str, LossConfig]) -> dict[str, LossConfig]:
    """Load each external plugin, which registers it for `submit`. Built-in ones would import torch."""
    for name, loss in losses.items():
        if name in RESERVED_NAMES or not (re.fullmatch(r"[\w-]+", name) or IMPORT_PATH.fullmatch(name)):
            raise ValueError(
                f"{name!r} cannot name a loss term. Use letters, digits, _ and -. The paper's terms are "
                "navigation, semantic and spatial"
            )
        plugin_name = loss.plugin or name
        # A stage can remove a checkpoint's term without having its plugin.
        is_removal = loss == LossConfig(weight=0) and ":" not in name
        if not is_removal and not LOSSES.is_builtin(plugin_name):
            LOSSES.parse_settings(plugin_name, loss.settings)
    return losses


StageLosses = Annotated[dict[str, LossConfig], AfterValidator(_validate_plugins)]
"""The type of a stage's setting that holds its loss terms, by name."""


def merge_loss_configs(config: ModelConfig, stage_losses: Mapping[str, LossConfig]) -> dict[str, LossConfig]:
    """Return the terms of `config` updated with `stage_losses`, by name, starting with the paper's."""
    losses = {name: LossConfig(weight=weight) for name, weight in config.loss_weights.items()}
    # The paper's terms stay at weight 0, because ZeRO needs a gradient for the predictors' parameters.
    paper_names = config.model_copy(update={"losses": {}}).loss_weights
    for name, loss in stage_losses.items():
        if loss.weight or name in paper_names:
            losses[name] = loss
        else:
            losses.pop(name, None)
    return losses


def list_loss_modules(config: ModelConfig, stage_losses: Mapping[str, LossConfig]) -> list[str]:
    """Return the module that defines each loss of a stage that trains `config` with `stage_losses`."""
    losses = merge_loss_configs(config, stage_losses)
    return [LOSSES.get_module_name(loss.plugin or name) for name, loss in losses.items()]


def get_loss_fingerprint_fields(stage_losses: Mapping[str, LossConfig]) -> dict[str, Any]:
    """Return `stage_losses` as JSON values, with the settings that each plugin's class fingerprints."""
    fields = {}
    for name, loss in stage_losses.items():
        plugin_name = loss.plugin or name
        settings = LOSSES.parse_settings(plugin_name, loss.settings) if loss.weight else None
        fields[name] = {
            "weight": loss.weight,
            "plugin": plugin_name,
            "settings": settings.get_fingerprint_fields() if settings else {},
        }
    return fields
