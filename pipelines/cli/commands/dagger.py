"""Record the expert, or relabel a checkpoint's rollouts"""

from argparse import ArgumentParser, Namespace
from typing import Any

from pipelines.cli import recipe_arguments, single_stage


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--checkpoint", help="the policy to roll out (default: the expert)")
    single_stage.add_episode_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    return recipe_arguments.execute_recipe(single_stage.build_recipe(arguments), arguments)
