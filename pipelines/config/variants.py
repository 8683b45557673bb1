"""Named variants of a recipe: the paper's systems and ablations, and the recipe's own."""

from collections.abc import Callable, Iterable
from typing import Any

from pipelines.config.loader import Fields, apply_overrides, validate_recipe
from pipelines.config.recipe import Recipe
from pipelines.config.stages.train import BEST_DIRECTORY
from prospect.errors import InputError, suggest_name

VARIANTS = {
    "both": ["stage1"],
    "siglip-only": ["with-cut3r", "model.fusion.form=none"],
    "with-cut3r": ["stage1", "model.prediction.targets=none"],
    "2d-only": ["stage1", "model.prediction.targets=2d"],
    "3d-only": ["stage1", "model.prediction.targets=3d"],
    "streamvln": ["siglip-only", "model.keyframe_tokens=all"],
    "leaky": ["stage1", "model.prediction.mask=leaky"],
    "unisolated": ["stage1", "model.prediction.mask=unisolated"],
    "vggt": ["stage1", "model.spatial.encoder=vggt"],
    "infinite-vggt": ["stage1", "model.spatial.encoder=infinite_vggt"],
    "masked-history": ["model.action_history=masked"],
}
"""The packaged variants, each a list of overrides and other variants. A recipe's `variants` extend them."""

GROUPS = {
    "table2": ["both", "siglip-only", "with-cut3r", "2d-only", "3d-only"],
    "table3": ["both", "vggt", "infinite-vggt"],
    "table5": ["both", "leaky", "unisolated"],
    "dagger": ["more-demonstrations", "relabels"],
}


def _keep_first_training(stages: Fields) -> Fields:
    """Drop the stages after the first training, because the paper's ablations train only once."""
    return _truncate_stages(stages, _list_stages_of_kind(stages, "train")[0])


def _keep_dagger_training(stages: Fields) -> Fields:
    """Drop the stages after the last training. Raises `InputError` if there is no DAgger stage."""
    _list_stages_of_kind(stages, "dagger")
    return _truncate_stages(stages, _list_stages_of_kind(stages, "train")[-1])


def _replace_dagger_with_expert(stages: Fields) -> Fields:
    """Spend DAgger's budget on expert rollouts instead, in new houses if the recipe generates them."""
    demonstrations: Fields = next(
        (stage for stage in stages.values() if stage["kind"] == "demonstrations"), {}
    )
    new_stages: Fields = {}
    for name, stage in _keep_dagger_training(stages).items():
        if stage["kind"] == "dagger":
            new_names = {source: f"{source}_{name}" for source in stage["episodes"] if source in stages}
            # A stage's name seeds its houses, so a copy generates different ones.
            new_stages |= {new_name: stages[source] for source, new_name in new_names.items()}
            episodes = [new_names.get(source, source) for source in stage["episodes"]]
            stage = stage | {
                "episodes": episodes,
                "expert": demonstrations.get("expert", {}),
                "expert_share": 1,
            }
        new_stages[name] = stage
    return new_stages


STAGE_TRANSFORMS: dict[str, Callable[[Fields], Fields]] = {
    "stage1": _keep_first_training,
    "relabels": _keep_dagger_training,
    "more-demonstrations": _replace_dagger_with_expert,
}
"""The variants that add or remove stages, each a function from the old stages to the new ones."""


def apply_variants(recipe: Recipe, variants: Iterable[str]) -> Recipe:
    """Return `recipe` with `variants` applied. Each is a variant's name or a `KEY=VALUE` override."""
    variants = list(variants)
    fields = recipe.model_dump(exclude_unset=True)
    steps = _expand_variants(variants, recipe)
    fields = apply_overrides(fields, [step for step in steps if step not in STAGE_TRANSFORMS])
    for transform_name in dict.fromkeys(step for step in steps if step in STAGE_TRANSFORMS):
        stages = validate_recipe(fields, " ".join(variants)).model_dump(exclude_unset=True)["stages"]
        fields["stages"] = STAGE_TRANSFORMS[transform_name](stages)
    return validate_recipe(fields, " ".join(variants))


def _expand_variants(variants: Iterable[str], recipe: Recipe, ancestors: tuple[str, ...] = ()) -> list[str]:
    steps = []
    known_names = [*STAGE_TRANSFORMS, *VARIANTS, *recipe.variants]
    for variant in variants:
        if variant in ancestors:
            raise InputError(f"The variant {variant!r} names itself. Remove that from `variants`.")
        if "=" not in variant and variant not in known_names:
            raise InputError(
                f"There is no variant {variant!r}. {suggest_name(variant, [*known_names, *GROUPS])}"
            )
        parts = [*VARIANTS.get(variant, []), *recipe.variants.get(variant, [])]
        if "=" in variant or variant in STAGE_TRANSFORMS:
            steps.append(variant)
        steps += _expand_variants(parts, recipe, (*ancestors, variant))
    return steps


def _list_stages_of_kind(stages: Fields, kind: str) -> list[str]:
    names = [name for name, stage in stages.items() if stage["kind"] == kind]
    if not names:
        raise InputError(f"That variant needs a recipe with a `{kind}` stage.")
    return names


def _truncate_stages(stages: Fields, train_stage_name: str) -> Fields:
    """Return the stages up to `train_stage_name`, followed by evaluations of its checkpoint.

    Duplicate evaluations and control conditions are dropped. An evaluation of a best checkpoint remains one
    if that stage validates.
    """
    names = list(stages)
    end_index = names.index(train_stage_name) + 1
    retained_names = names[:end_index]
    later_names = names[end_index:]
    evaluations: dict[str, Any] = {}
    best_name = f"{train_stage_name}/{BEST_DIRECTORY}"
    has_best = stages[train_stage_name].get("validation") is not None
    retained_checkpoints = train_stage_name, best_name
    for name in sorted(
        later_names, key=lambda name: stages[name].get("checkpoint") not in retained_checkpoints
    ):
        stage = {key: value for key, value in stages[name].items() if key != "published"}
        is_best = (stage.get("checkpoint") or "").endswith(f"/{BEST_DIRECTORY}")
        if not stage.get("policy"):
            stage["checkpoint"] = best_name if is_best and has_best else train_stage_name
        if stage["kind"] == "eval" and not stage.get("control") and stage not in evaluations.values():
            evaluations[name] = stage
    retained_names += [
        name for name in later_names if any(name == stage["episodes"] for stage in evaluations.values())
    ]
    return {name: stages[name] for name in retained_names} | evaluations
