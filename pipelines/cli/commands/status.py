"""Show each stage's state, progress and error"""

import textwrap
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from typing import Any

from rich import filesize

from infra.storage.paths import resolve_path
from pipelines.cli.terminal_text import align_columns, print_lines
from pipelines.core.output_listing import format_description, format_local_time

MAX_LISTED_OUTPUTS = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the --out of a run: a directory or an s3:// prefix")


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.orchestration.status import get_status

    return get_status(resolve_path(arguments.root))


def show(result: dict[str, Any]) -> None:
    stages = result["stages"]
    rows = [_build_row(name, stage) for name, stage in stages.items()]
    lines = [_format_heading(result), "", *align_columns([["stage", "state", "time", "updated", ""], *rows])]
    errors = {name: stage for name, stage in stages.items() if stage["error"]}
    for name, stage in errors.items():
        lines += "", f"{name}:", textwrap.indent(stage["error"], "  ")
        if stage["log"]:
            lines.append(f"  Log: {stage['log']}")
    command_error = result["command"] and result["command"]["error"]
    if command_error and command_error not in (stage["error"] for stage in errors.values()):
        lines += "", f"error: {command_error}"
    if result["state"] in ("killed", "interrupted"):
        lines += "", "The same command resumes it."
    for stage_name, outputs in result["outputs"].items():
        if len(outputs) > 1:
            lines += "", *_format_outputs(stage_name, outputs)
    print_lines(lines)


def _format_heading(result: dict[str, Any]) -> str:
    heading = f"{result['root']}: {result['state']}"
    command = result["command"]
    if not command:
        return heading
    start_time = format_local_time(command["started_at"])
    return f"{heading} (started {start_time} on {command['host']}, pid {command['pid']})"


def _build_row(name: str, stage: dict[str, Any]) -> list[str]:
    details = ["out of date"] if stage["out_of_date"] else []
    progress = stage["progress"]
    if stage["summary"]:
        details.append(stage["summary"].partition("\n")[0])
    elif progress:
        details.append("{completed:,}/{total:,} {unit}".format(**progress))
        if progress["seconds_remaining"] is not None:
            details.append(f"{_format_duration(progress['seconds_remaining'])} remaining")
    duration = "" if stage["seconds"] is None else _format_duration(stage["seconds"])
    update_time = format_local_time(stage["updated_at"]) if stage["updated_at"] else ""
    return [name, stage["state"], duration, update_time, ", ".join(details)]


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _format_outputs(stage_name: str, outputs: list[Any]) -> list[str]:
    rows = [
        [
            "  *" if output["current"] else "",
            output["directory"].rpartition("/")[2],
            filesize.decimal(output["bytes"]),
            format_description(output),
        ]
        for output in reversed(outputs[-MAX_LISTED_OUTPUTS:])
    ]
    omitted = ["     `prospect inspect` on the stage's directory lists all."] * (len(outputs) > len(rows))
    return [f"{stage_name} has {len(outputs)} outputs (* is current):", *align_columns(rows), *omitted]
