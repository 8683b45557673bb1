"""`prospect dagger`, `cache`, `train` and `eval` each run a recipe of one stage."""

import contextlib
from argparse import ArgumentParser, Namespace

from infra.storage.paths import resolve_path
from model.card import Card
from model.config import ModelConfig
from pipelines.cli import recipe_arguments
from pipelines.config.loader import Fields, apply_overrides, read_fields, validate_recipe
from pipelines.config.recipe import Recipe
from pipelines.core.checkpoints import normalize_checkpoint
from pipelines.core.weights import HubRevisions
from prospect.errors import InputError
from prospect.settings import merge_mappings


def add_episode_arguments(parser: ArgumentParser, allow_multiple: bool = False) -> None:
    """Add the arguments of a stage that reads episodes. With `allow_multiple`, `--episodes` is a list."""
    _add_common_arguments(parser)
    episodes_help = "a VLN-CE episode file, or the output of a `generate` stage"
    if allow_multiple:
        episodes_help += "; may be repeated"
    parser.add_argument(
        "--episodes", required=True, action="append" if allow_multiple else "store", help=episodes_help
    )
    parser.add_argument("--scenes", help="the directory that an episode file's scene ids are relative to")
    parser.add_argument("--gt", help="the ground truth, if it is not beside the episode file")
    parser.add_argument(
        "--language", action="append", default=[], help="keep only episodes in this language; may be repeated"
    )


def add_frame_dataset_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of a stage that reads trajectories and questions."""
    _add_common_arguments(parser)
    for kind in "trajectories", "questions":
        parser.add_argument(
            f"--{kind}",
            action="append",
            default=[],
            metavar="OUTPUT",
            help=f"an output with {kind}; may be repeated",
        )
    parser.add_argument("--checkpoint", help="take the model from this checkpoint, not from --recipe")
    parser.add_argument("--cache", help="the teacher cache's directory (default: ROOT/latents)")


def _add_common_arguments(parser: ArgumentParser) -> None:
    recipe_arguments.add_root_arguments(parser)
    parser.add_argument("--recipe", help=f"take settings from {recipe_arguments.RECIPE_HELP}")


def build_recipe(arguments: Namespace) -> Recipe:
    """Return the single-stage recipe that the command's `arguments` describe."""
    options = vars(arguments)
    kind = arguments.command  # The stage is also named after its kind.
    if kind == "dagger" and not arguments.checkpoint:
        kind = "demonstrations"
    fields = read_fields(arguments.recipe) if arguments.recipe else {}
    uses_checkpoint_model = arguments.checkpoint and "model" not in fields
    if uses_checkpoint_model:
        revisions = HubRevisions(resolve_path(arguments.out))
        with contextlib.suppress(InputError):  # The stage's own checks report a bad checkpoint.
            fields["model"] = Card.read(revisions.locate_checkpoint(arguments.checkpoint)).model.model_dump()
    # The recipe's first stage of this kind provides the settings, but not the inputs.
    recipe_stages = fields.pop("stages", {}).values()
    template: Fields = next((stage for stage in recipe_stages if stage.get("kind") == kind), {})
    checkpoint = arguments.checkpoint and normalize_checkpoint(arguments.checkpoint)
    stage = merge_mappings(template, {"kind": kind, "checkpoint": checkpoint})
    if options.get("policy"):
        stage.pop("checkpoint", None)
        stage["policy"] = arguments.policy
    if "policy" in template and template["policy"] != options.get("policy"):
        stage = merge_mappings(stage, {"policy": options.get("policy"), "policy_settings": None})
    if "trajectories" in options:
        stage |= {key: list(map(_make_absolute, options[key])) for key in ("trajectories", "questions")}
    elif arguments.scenes:
        stage["episodes"] = "episodes"
        files = {key: _make_absolute(options[key]) for key in ("episodes", "scenes", "gt")}
        fields["data"] = {"episodes": files | {"languages": arguments.language}}
    elif resolve_path(arguments.episodes).is_file():
        raise InputError("An episode file needs --scenes, the directory that its scene ids are relative to.")
    elif arguments.gt or arguments.language:
        raise InputError("--gt and --language apply to an episode file. Name the file, and pass --scenes.")
    else:
        stage["episodes"] = _make_absolute(arguments.episodes)
    fields = merge_mappings(fields, {"stages": {kind: stage}})
    if options.get("cache"):
        fields["cache"] = options["cache"]
    overrides = (
        text if text.split("=")[0].split(".")[0] in Recipe.model_fields else f"stages.{kind}.{text}"
        for text in arguments.overrides
    )
    recipe = validate_recipe(apply_overrides(fields, overrides), f"of `prospect {arguments.command}`")
    if uses_checkpoint_model and recipe.model:
        # Marks every field as set, so that a `null` override is compared with the checkpoint too.
        return recipe.model_copy(update={"model": ModelConfig(**recipe.model.model_dump())})
    return recipe


def _make_absolute(text: str | None) -> str | None:
    """Return `text` as an absolute path, which cannot be mistaken for a stage name."""
    return text and str(resolve_path(text))
