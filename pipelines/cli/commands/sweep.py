"""Run variants of a recipe concurrently, and compare them"""

from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.paths import resolve_path
from pipelines.cli import recipe_arguments
from pipelines.core.installation import require_training
from pipelines.sweep.grid import expand_grid


def add_arguments(parser: ArgumentParser) -> None:
    recipe_arguments.add_recipe_arguments(parser, allow_only=False)
    recipe_arguments.add_sweep_arguments(parser, required=True)


def run(arguments: Namespace) -> dict[str, Any]:
    require_training()
    from pipelines.sweep.runner import run_sweep

    recipes = expand_grid(recipe_arguments.read_recipe(arguments), arguments.over, arguments.seeds)
    return run_sweep(recipes, resolve_path(arguments.out), recipe_arguments.get_reuse_policy(arguments))


def show(result: dict[str, Any]) -> None:
    from pipelines.eval.report.formats import print_tables
    from pipelines.sweep.table import build_sweep_table

    print_tables([build_sweep_table(result["table"])])
