"""Compute missing teacher latents"""

from argparse import ArgumentParser, Namespace
from typing import Any

from pipelines.cli import recipe_arguments, single_stage


def add_arguments(parser: ArgumentParser) -> None:
    single_stage.add_frame_dataset_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    return recipe_arguments.execute_recipe(single_stage.build_recipe(arguments), arguments)
