"""Compares a recipe's `model` with a checkpoint's, so that no `model.*` setting is silently ignored."""

from pathlib import PurePath

from infra.storage.paths import resolve_path
from model.config import ModelConfig
from pipelines.config.recipe import Recipe
from pipelines.config.stages.train import Export, Optimization, strip_best_suffix
from pipelines.core.weights import PARTS, HubRevisions, Part, validate_weights
from prospect.errors import InputError, format_bullets

PREDICTION_WEIGHTS = {"gamma", "alpha", "beta"}


def apply_loss_overrides(recipe: Recipe, config: ModelConfig) -> ModelConfig:
    """Return `config`, which a stage trains, with the loss weights that `recipe.model` sets explicitly."""
    if recipe.model is None:
        return config
    weights = recipe.model.prediction.model_dump(include=PREDICTION_WEIGHTS, exclude_unset=True)
    changes = recipe.model.model_dump(include={"losses"}, exclude_unset=True)
    return config.model_copy(update=changes | {"prediction": config.prediction.model_copy(update=weights)})


def check_model_overrides(
    recipe: Recipe, stored: ModelConfig, checkpoint: str, revisions: HubRevisions
) -> None:
    """Raises `InputError` if `recipe.model` contradicts `stored`, the model of `checkpoint`.

    `checkpoint` is a stage name or a path. Settings may differ if they take effect elsewhere: loss weights
    in a recipe that trains, and pretrained weights in one that builds its own model and also runs a baseline.
    """
    requested = recipe.model
    if requested is None:
        return
    is_baseline = _is_baseline(recipe, checkpoint)
    if is_baseline or any(isinstance(stage, Optimization) for stage in recipe.stages.values()):
        stored = apply_loss_overrides(recipe, stored)
    conflicts = requested.find_conflicts(stored)
    if not conflicts and not is_baseline and checkpoint not in recipe.stages:
        for part in PARTS:
            source = getattr(requested, part).weights
            reason = _compare_weights(stored, part, source, revisions)
            if reason:
                conflicts.append(
                    f"{part}.weights is {source!r}, not {getattr(stored, part).weights!r}{reason}"
                )
    if conflicts:
        raise InputError(
            f"The recipe's model contradicts {checkpoint}. Remove these overrides:"
            + format_bullets(f"model.{conflict}" for conflict in conflicts)
        )


def _is_baseline(recipe: Recipe, checkpoint: str) -> bool:
    """Whether some stage builds `recipe.model`, and none continues training from `checkpoint`."""
    stages = recipe.stages.values()
    parents = {
        stage.checkpoint and strip_best_suffix(stage.checkpoint)
        for stage in stages
        if isinstance(stage, Optimization)
    }
    builds_model = None in parents or any(isinstance(stage, Export) for stage in stages)
    return builds_model and checkpoint not in parents


def _compare_weights(stored: ModelConfig, part: Part, source: str, revisions: HubRevisions) -> str | None:
    """Return None if `source` has the pretrained weights of `stored`, or else an error message's ending."""
    stored_source = getattr(stored, part).weights
    if source in (stored_source, stored_source.partition("@")[0]):
        return None
    if "random" in (source, stored_source):
        return "."
    path = resolve_path(source)
    if str(path) == stored_source:
        return None
    if not path.exists() and path.name == PurePath(stored_source).name:
        return None  # The path is another machine's. The checkpoint contains the weights that it needs.
    try:
        validate_weights(stored, part, source, revisions)
    except InputError as error:
        return f": {error}"
    return None
