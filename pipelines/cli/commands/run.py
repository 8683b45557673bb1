"""Run or resume a recipe"""

from argparse import ArgumentParser, Namespace
from typing import Any

from pipelines.cli import recipe_arguments


def add_arguments(parser: ArgumentParser) -> None:
    recipe_arguments.add_recipe_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    return recipe_arguments.execute_recipe(recipe_arguments.read_recipe(arguments), arguments, arguments.only)
