"""Checks a stage's loss plugins and their labels in the driver, before any worker starts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from model.config import ModelConfig
from model.loss_config import LOSSES, LossConfig
from model.trajectory import OPTIONAL_COLUMNS, MissingFieldError, Trajectory
from pipelines.data.frame_datasets import FrameDataset
from pipelines.train.spec import TrainingSpec, ValidationSpec
from prospect.errors import InputError, format_bullets, suggest_name

if TYPE_CHECKING:
    from model.loss_terms import LossTerm

logger = logging.getLogger(__name__)


def check_losses(config: ModelConfig, stage_losses: Mapping[str, LossConfig]) -> None:
    """Raise `InputError` unless the terms of `config` and `stage_losses` load and build their heads."""
    if not config.losses and not stage_losses:
        return
    plugin_names = LOSSES.list_names()
    for name in config.losses:
        if name not in stage_losses and name not in plugin_names:
            raise InputError(
                f"model.losses has {name!r}, but no such loss is installed. "
                f"{suggest_name(name, plugin_names)} To train from a checkpoint without its loss, set "
                f"losses.{name}=0 in the train stage."
            )
    from model.loss_terms import load_loss, load_loss_terms  # This imports torch.

    for term in load_loss_terms(config, stage_losses).values():
        term.build_head(config)
    for name, loss_config in stage_losses.items():
        if not loss_config.weight and name not in config.loss_weights:
            load_loss(name, loss_config)  # A misspelled name would remove nothing.


def check_labels(spec: TrainingSpec) -> None:
    """Raise `InputError` if no trajectory has labels for a loss, and warn if one input has none.

    A loss that selects the best checkpoint also needs labels in the validation trajectories.
    """
    if not spec.card.model.losses and not spec.stage.losses:
        return
    from model.loss_terms import load_loss_terms

    for term in load_loss_terms(spec.card.model, spec.stage.losses).values():
        if not term.has_labels:
            continue
        reasons = [_explain_missing_labels(term, directory) for directory in spec.trajectories]
        reason_list = format_bullets(filter(None, reasons))
        if all(reasons):
            raise InputError(
                f"No trajectory has labels for the loss {term.name!r}:{reason_list}\nImported trajectories "
                "have no poses or goal distances, and releases up to 0.5.0 stored no goal distances. Record "
                "trajectories under another stage name or root, or remove the loss."
            )
        if any(reasons):
            logger.warning("The loss %r ignores these trajectories:%s", term.name, reason_list)
        if spec.validation and spec.validation.trajectories:
            _check_validation_labels(term, spec.validation)


def _check_validation_labels(term: "LossTerm", validation: ValidationSpec) -> None:
    reasons = [_explain_missing_labels(term, directory) for directory in validation.trajectories]
    if not all(reasons):
        return
    metric = f"loss_{term.name}"
    message = f"The validation's {metric} is always 0, because it has no labels:{format_bullets(reasons)}"
    if validation.settings.selection_metric == metric:
        raise InputError(f"{message}\nChoose another `validation.metric`.")
    logger.warning("%s", message)


def _explain_missing_labels(term: "LossTerm", directory: Path) -> str | None:
    """Return why no trajectory in `directory` has a label for `term`, or None if one has."""
    dataset = FrameDataset.open([directory], ["instruction", "executed", "expert", *OPTIONAL_COLUMNS])
    reason = "compute_labels returned no finite label"
    for row_index in range(len(dataset.table)):
        try:
            labels = term.compute_labels(Trajectory(dataset.get_row(row_index)))
        except MissingFieldError as error:
            reason = f"no `{error}` are stored"
            continue
        if labels is not None and labels.isfinite().reshape(len(labels), -1).all(1).any():
            return None
    return f"{directory}: {reason}"
