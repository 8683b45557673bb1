"""The arguments and helpers shared by the commands that run a recipe."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from infra.storage.paths import resolve_path
from pipelines.config.loader import PACKAGED_RECIPES
from pipelines.config.recipe import Recipe
from pipelines.config.variants import GROUPS, STAGE_TRANSFORMS, VARIANTS
from pipelines.orchestration.launch import launch_recipe, load_recipe_with_variants

if TYPE_CHECKING:
    from pipelines.core.context import ReusePolicy

RECIPE_HELP = f"a YAML file, or one of: {', '.join(PACKAGED_RECIPES)}"


def add_root_arguments(parser: ArgumentParser, default_root: str | None = None) -> None:
    """Add `--out`, the reuse options and overrides. `--out` is required without a `default_root`."""
    parser.epilog = "KEY=VALUE arguments override settings."
    parser.set_defaults(overrides=[])
    parser.add_argument(
        "--out",
        required=not default_root,
        default=default_root,
        metavar="ROOT",
        help="a directory or s3:// prefix to write under",
    )
    parser.add_argument(
        "--stale", choices=["keep", "redo"], help="reuse or recompute outputs of other source code"
    )
    parser.add_argument(
        "--remake",
        action="append",
        default=[],
        metavar="STAGE",
        help="if this stage's finished output is unusable, run it again in a new directory; may be repeated",
    )


def add_recipe_arguments(
    parser: ArgumentParser, default_root: str | None = None, allow_only: bool = True
) -> None:
    """Add the root arguments, the recipe, `--variant` and, if `allow_only`, `--only`."""
    add_root_arguments(parser, default_root)
    parser.add_argument("recipe", help=RECIPE_HELP)
    parser.add_argument(
        "--variant",
        action="append",
        default=[],
        help=f"a variant that the recipe defines, or one of: {', '.join([*STAGE_TRANSFORMS, *VARIANTS])}",
    )
    if allow_only:
        parser.add_argument("--only", metavar="STAGE", help="run only this stage, on earlier stages' outputs")


def add_sweep_arguments(parser: ArgumentParser, required: bool) -> None:
    """Add `--over`, which is mandatory if `required`, and `--seeds`."""
    over_help = f"variants to compare, groups of them ({', '.join(GROUPS)}), or KEY=A,B"
    parser.add_argument(
        "--over", nargs="+", action="extend", required=required, metavar="VARIANT", help=over_help
    )
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="runs of each variant (default: 1)")


def read_recipe(arguments: Namespace) -> Recipe:
    """Load the recipe that `arguments` names, with its overrides and variants applied."""
    return load_recipe_with_variants(arguments.recipe, arguments.overrides, arguments.variant)


def get_reuse_policy(arguments: Namespace) -> "ReusePolicy":
    """Return the policy that `--stale` and `--remake` specify."""
    from pipelines.core.context import ReusePolicy

    return ReusePolicy(arguments.stale, frozenset(arguments.remake))


def execute_recipe(recipe: Recipe, arguments: Namespace, only: str | None = None) -> dict[str, Any]:
    """Run `recipe`, or its stage `only`, under `--out`, and return the summary."""
    variants = getattr(arguments, "variant", [])
    return launch_recipe(
        recipe, resolve_path(arguments.out), only, arguments.stale, arguments.remake, variants
    )
