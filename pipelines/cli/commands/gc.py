"""Delete a root's superseded outputs, except those that something depends on"""

from argparse import ArgumentParser, Namespace
from typing import Any

from rich import filesize

from infra.storage.paths import resolve_path
from pipelines.cli.terminal_text import align_columns, print_lines
from pipelines.core.output_listing import format_local_time


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the --out of a run: a directory or an s3:// prefix")
    parser.add_argument(
        "--dry-run", action="store_true", help="show what would be deleted, and delete nothing"
    )


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.orchestration.collection import collect_garbage

    return collect_garbage(resolve_path(arguments.root), arguments.dry_run)


def show(result: dict[str, Any]) -> None:
    from pipelines.orchestration.retention import CURRENT_REASON

    verb = "would free" if result["dry_run"] else "freed"
    retained = [output for output in result["kept"] if output["reason"] != CURRENT_REASON]
    rows = [
        [
            action,
            output["directory"].removeprefix(f"{result['root']}/"),
            filesize.decimal(output["bytes"]),
            format_local_time(output["time"]),
            output.get("reason", "superseded"),
        ]
        for action, outputs in (("kept", retained), (verb, result["freed"]))
        for output in outputs
    ]
    total = (
        f"{verb.capitalize()} {filesize.decimal(result['freed_bytes'])}. Outputs: {len(result['freed']):,} "
        f"superseded, {len(result['kept']) - len(retained):,} current, {len(retained):,} others kept."
    )
    print_lines([*align_columns(rows), total])
