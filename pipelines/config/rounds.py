"""Expands the `rounds` of a recipe's DAgger stages into stages that each run once."""

from collections.abc import Mapping
from typing import Any

from pipelines.config.recipe import Recipe
from pipelines.config.stages.base import Stage
from pipelines.config.stages.cache import Cache
from pipelines.config.stages.rollout import Dagger
from pipelines.config.stages.train import Train
from prospect.errors import InputError

FIRST_ROUND_SUFFIX = "-round1"
"""Selects round 1 in a checkpoint's name. That round's stages have no suffix, so `rounds` can be raised."""


def expand_rounds(recipe: Recipe) -> Recipe:
    """Return `recipe` with a rollout, a cache and a training stage for each round, and no `rounds` setting.

    Round 1 keeps the names of its stages, and round K follows it as `NAME-roundK`. Later stages get the last
    round's checkpoint and the trajectories of all rounds. Raises `InputError` if `rounds` cannot take effect.
    """
    stages: dict[str, Stage] = {}
    checkpoints: dict[str, str] = {}
    trajectories: dict[str, list[str]] = {}
    pending_daggers: dict[str, Dagger] = {}
    for name, declared_stage in recipe.stages.items():
        stage = _redirect_inputs(declared_stage, checkpoints, trajectories)
        stages[name] = stage
        if isinstance(stage, Dagger):
            _check_expert_shares(name, stage)
            stages[name] = _select_round(stage, 1)
            if stage.rounds > 1:
                pending_daggers[name] = stage
        if isinstance(stage, Train):
            sources = [source for source in pending_daggers if source in stage.trajectories]
            daggers = {source: pending_daggers.pop(source) for source in sources}
            round_count = _get_round_count(name, daggers)
            for round_number in range(2, round_count + 1):
                round_stages = _build_round(stages, daggers, name, round_number)
                _check_names_unused(recipe, round_stages)
                stages |= round_stages
            checkpoints[name] = _get_round_name(name, round_count)
            if name + FIRST_ROUND_SUFFIX not in recipe.stages:
                checkpoints[name + FIRST_ROUND_SUFFIX] = name
            trajectories |= {source: _list_round_names(source, round_count) for source in daggers}
    for name, dagger in pending_daggers.items():
        raise InputError(
            f"stages.{name}.rounds={dagger.rounds} needs a later `train` stage that has {name!r} in its "
            "`trajectories`. Add one, or set `rounds` to 1."
        )
    return recipe.model_copy(update={"stages": stages})


def _get_round_name(name: str, round_number: int) -> str:
    return name if round_number == 1 else f"{name}-round{round_number}"


def _list_round_names(name: str, round_count: int) -> list[str]:
    return [_get_round_name(name, round_number) for round_number in range(1, round_count + 1)]


def _select_round(dagger: Dagger, round_number: int) -> Dagger:
    """Return `dagger` as a stage of one round, with the `expert_share` of round `round_number`."""
    changes: dict[str, Any] = {"rounds": None}
    if isinstance(dagger.expert_share, list):
        changes["expert_share"] = dagger.get_expert_share(round_number)
    return dagger.copy_with_overrides(changes)


def _build_round(
    stages: Mapping[str, Stage], daggers: Mapping[str, Dagger], train_name: str, round_number: int
) -> dict[str, Stage]:
    """Return the stages of round `round_number` of `daggers`, whose first round is among `stages`."""
    previous_checkpoint = _get_round_name(train_name, round_number - 1)
    copies: dict[str, Stage] = {
        name: _select_round(dagger, round_number).copy_with_overrides({"checkpoint": previous_checkpoint})
        for name, dagger in daggers.items()
    }
    for name, stage in stages.items():
        if isinstance(stage, Cache):
            sources = [
                _get_round_name(source, round_number) for source in stage.trajectories if source in daggers
            ]
            if sources:
                copies[name] = stage.copy_with_overrides({"trajectories": sources, "questions": None})
    trajectories = {name: _list_round_names(name, round_number) for name in daggers}
    train = _redirect_inputs(stages[train_name], {}, trajectories)
    copies[train_name] = train.copy_with_overrides({"checkpoint": previous_checkpoint})
    return {
        _get_round_name(name, round_number): stage.copy_with_overrides({"published": None})
        for name, stage in copies.items()
    }


def _redirect_inputs(
    stage: Stage, checkpoints: Mapping[str, str], trajectories: Mapping[str, list[str]]
) -> Stage:
    """Return `stage` with the stage names in its inputs replaced by their values in the two mappings."""

    def redirect_checkpoint(reference: str) -> str:
        name, separator, selector = reference.partition("/")  # As in `train2/best`.
        return checkpoints.get(name, name) + separator + selector

    inputs = stage.model_dump(include={"checkpoint", "checkpoints", "trajectories"}, exclude_defaults=True)
    changes: dict[str, Any] = {}
    if "checkpoint" in inputs:
        changes["checkpoint"] = redirect_checkpoint(inputs["checkpoint"])
    if "checkpoints" in inputs:
        changes["checkpoints"] = list(map(redirect_checkpoint, inputs["checkpoints"]))
    if "trajectories" in inputs:
        sources = inputs["trajectories"]
        changes["trajectories"] = [name for source in sources for name in trajectories.get(source, [source])]
    return stage.model_copy(update=changes)


def _get_round_count(train_name: str, daggers: Mapping[str, Dagger]) -> int:
    round_counts = {dagger.rounds for dagger in daggers.values()}
    if len(round_counts) > 1:
        settings = " and ".join(f"stages.{name}.rounds={dagger.rounds}" for name, dagger in daggers.items())
        raise InputError(f"{settings} repeat the same stage, {train_name!r}. Give them one value.")
    return max(round_counts, default=1)


def _check_expert_shares(name: str, dagger: Dagger) -> None:
    if isinstance(dagger.expert_share, list) and len(dagger.expert_share) > dagger.rounds:
        raise InputError(
            f"stages.{name}.expert_share has {len(dagger.expert_share)} values, but `rounds` is "
            f"{dagger.rounds}. Shorten the list, or raise `rounds`."
        )


def _check_names_unused(recipe: Recipe, round_stages: Mapping[str, Stage]) -> None:
    for name in round_stages:
        if name in recipe.stages or name in recipe.data:
            raise InputError(
                f"`rounds` adds a stage {name!r}, but the recipe already uses that name. Rename it."
            )
