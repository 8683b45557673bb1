"""Expands the arguments of `--over` and `--seeds` into recipes."""

import itertools
import json
from collections.abc import Sequence

from pipelines.config.loader import parse_yaml
from pipelines.config.recipe import Recipe
from pipelines.config.variants import GROUPS, apply_variants
from prospect.errors import InputError


def expand_grid(recipe: Recipe, specifications: Sequence[str], seed_count: int) -> dict[str, list[Recipe]]:
    """Return, for the label of each grid point, one variant of `recipe` per seed.

    The named variants in `specifications` form one axis, and each `KEY=A,B` forms another.
    """
    if seed_count < 1:
        raise InputError("--seeds must be 1 or more.")
    axes = _parse_axes(specifications)
    labelled_keys = [key for key, axis in axes.items() if len(axis) > 1 or not key] or list(axes)
    recipes = {}
    for value_labels in itertools.product(*axes.values()):
        point = dict(zip(axes, value_labels, strict=True))
        label = " ".join(point[key] for key in labelled_keys)
        variant = apply_variants(recipe, [axes[key][value_label] for key, value_label in point.items()])
        recipes[label] = [offset_seeds(variant, offset) for offset in range(seed_count)]
    return recipes


def _parse_axes(specifications: Sequence[str]) -> dict[str, dict[str, str]]:
    """Map each setting's key, or "" for named variants, to a mapping from label to variant."""
    axes: dict[str, dict[str, str]] = {}
    for specification in specifications:
        key, separator, values_text = specification.partition("=")
        if separator:
            axis = axes.setdefault(key, {})
            for value in parse_yaml(f"[{values_text}]", specification):
                value_label = value if isinstance(value, str) else json.dumps(value)
                axis[f"{key}={value_label}"] = f"{key}={json.dumps(value)}"
        else:
            axis = axes.setdefault("", {})
            for part in specification.split(","):
                axis.update({name: name for name in GROUPS.get(part, [part])})
    if not all(axes.values()):
        raise InputError("Give each KEY after --over some values, as in model.grid=3,4.")
    return axes


def offset_seeds(recipe: Recipe, offset: int) -> Recipe:
    """Add `offset` to the seeds of initialization, training order and DAgger, but not of scene generation."""
    if not offset:
        return recipe
    generate_stages = {
        name: {"seed": recipe.seed}
        for name, stage in recipe.stages.items()
        if stage.kind == "generate" and stage.seed is None
    }
    model = recipe.model and {"seed": recipe.model.seed + offset}
    return recipe.copy_with_overrides(
        {"seed": recipe.seed + offset, "model": model, "stages": generate_stages}
    )
