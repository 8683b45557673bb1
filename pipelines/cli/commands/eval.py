"""Evaluate checkpoints or policies on benchmarks"""

import re
from argparse import ArgumentParser, Namespace
from typing import Any, get_args

from infra.storage.paths import resolve_path
from pipelines.cli import recipe_arguments, single_stage
from pipelines.config.loader import validate_recipe
from pipelines.config.recipe import Recipe
from pipelines.config.stages.evaluation import Lighting
from pipelines.config.stages.policies import validate_policy_name
from pipelines.core.checkpoints import is_remote_checkpoint, normalize_checkpoint
from pipelines.eval.names import make_unique_name, shorten_paths
from prospect.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    single_stage.add_episode_arguments(parser, allow_multiple=True)
    parser.add_argument(
        "checkpoints",
        nargs="*",
        metavar="CHECKPOINT",
        help="a directory, an s3:// prefix, hf://OWNER/NAME or models:/NAME/VERSION",
    )
    parser.add_argument(
        "--policy",
        action="append",
        default=[],
        dest="policies",
        metavar="NAME",
        help="expert, random, forward, an entry point, module:Class or a server's URL; may be repeated",
    )
    parser.add_argument("--exports", action="store_true", help="also evaluate the exports that training kept")
    parser.add_argument(
        "--lighting",
        action="append",
        default=[],
        choices=get_args(Lighting),
        help="a lighting condition; may be repeated",
    )


def run(arguments: Namespace) -> dict[str, Any]:
    policies = [_validate_policy(name) for name in arguments.policies]
    checkpoints, overrides = _split_positionals(arguments.checkpoints + arguments.overrides, bool(policies))
    if not checkpoints and not policies:
        raise InputError("Give a CHECKPOINT to evaluate, or --policy.")
    if not checkpoints and (arguments.exports or any(re.match(r"model[.=]", text) for text in overrides)):
        raise InputError("--exports and `model` overrides apply to a checkpoint, and not to --policy.")
    if arguments.gt and len(arguments.episodes) > 1:
        raise InputError("--gt is of one episode file. Put each _gt file beside its own, or write a recipe.")
    if arguments.lighting:
        overrides.append(f"lighting={arguments.lighting[0]}")
    arguments.overrides = overrides
    arguments.policies = policies
    arguments.checkpoint = next(iter(checkpoints), None)
    arguments.policy = next(iter(policies), None)
    recipes = _build_single_recipes(arguments)
    has_exports = arguments.exports or any(map(_is_exports_directory, checkpoints))
    if has_exports or max(len(checkpoints) + len(policies), len(recipes), len(arguments.lighting)) > 1:
        return recipe_arguments.execute_recipe(_merge_recipes(recipes, checkpoints, arguments), arguments)
    return recipe_arguments.execute_recipe(recipes[0], arguments)


def _validate_policy(name: str) -> str:
    try:
        return validate_policy_name(name)
    except ValueError as error:
        raise InputError(f"--policy: {error}") from None


def _is_exports_directory(checkpoint: str) -> bool:
    return not is_remote_checkpoint(checkpoint) and any(resolve_path(checkpoint).glob("step-*"))


def _split_positionals(positionals: list[str], has_policy: bool) -> tuple[list[str], list[str]]:
    """Return the checkpoints, with paths made absolute, and the KEY=VALUE overrides.

    Unless `has_policy`, the first is a checkpoint even if it contains `=`.
    """
    checkpoints: list[str] = []
    overrides = []
    for text in positionals:
        if (checkpoints or has_policy) and re.match(r"[\w.-]+=", text):
            overrides.append(text)
        else:
            checkpoints.append(normalize_checkpoint(text))
    return checkpoints, overrides


def _build_single_recipes(arguments: Namespace) -> list[Recipe]:
    """Return a recipe for each `--episodes`, with the first policy or else the first checkpoint."""
    has_episode_file = not all(resolve_path(episodes).is_dir() for episodes in arguments.episodes)
    recipes = []
    for episodes in arguments.episodes:
        options = vars(arguments) | {"episodes": episodes}
        if resolve_path(episodes).is_dir():
            options["scenes"] = None
            if has_episode_file:
                options["language"] = []  # --language applies only to the episode files.
        recipes.append(single_stage.build_recipe(Namespace(**options)))
    return recipes


def _merge_recipes(recipes: list[Recipe], checkpoints: list[str], arguments: Namespace) -> Recipe:
    """Merge the `recipes` of `_build_single_recipes` into one `evals` stage, with `checkpoints`."""
    fields = recipes[0].model_dump(exclude_unset=True, exclude={"data"})
    stage = fields["stages"]["eval"]
    datasets: dict[str, Any] = {}
    episodes = []
    short_names = shorten_paths(arguments.episodes)
    for short_name, path_text, recipe in zip(short_names, arguments.episodes, recipes, strict=True):
        if resolve_path(path_text).is_dir():
            episodes.append(str(resolve_path(path_text)))
        else:
            dataset_name = make_unique_name(re.sub(r"\W", "_", short_name), datasets)
            episodes.append(dataset_name)
            datasets[dataset_name] = recipe.data["episodes"]
    if not arguments.recipe and not any(text.startswith("model") for text in arguments.overrides):
        fields.pop("model", None)  # This is the first checkpoint's model, and the others may differ.
    stage.pop("checkpoint", None)
    if stage.pop("policy", None):
        stage["policies"] = arguments.policies
    stage |= {"kind": "evals", "checkpoints": checkpoints, "episodes": episodes, "exports": arguments.exports}
    stage["lighting"] = arguments.lighting or [stage.get("lighting", "day")]
    return validate_recipe(fields | {"data": datasets, "stages": {"evals": stage}}, "of `prospect eval`")
