"""Describe a data file, a trajectory directory, a checkpoint, an output or a stage's outputs"""

from argparse import ArgumentParser, Namespace
from typing import Any

from pipelines.cli.terminal_text import align_columns, print_lines
from pipelines.core.output_listing import format_description
from prospect.settings import flatten_mapping


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", help="a local path or an s3:// URL")


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.cli.inspection import inspect_path

    return inspect_path(arguments.path)


def show(result: dict[str, Any]) -> None:
    if result.get("kind") == "stage":
        outputs = reversed(result["outputs"])
        print_lines(align_columns([[output["directory"], format_description(output)] for output in outputs]))
        return
    leaves = dict(flatten_mapping(result))
    width = max(map(len, leaves))
    for key, value in leaves.items():
        text = repr(value) if "\n" in str(value) else value
        print(f"{key:<{width}}  {text}")
