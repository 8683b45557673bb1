"""Show the workers' logs of a run or of one stage"""

import logging
from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.paths import resolve_path
from pipelines.cli.terminal_text import print_lines

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("root", metavar="ROOT", help="the --out of a run: a directory or an s3:// prefix")
    parser.add_argument(
        "stage",
        nargs="?",
        metavar="STAGE",
        help="a stage, or a sweep's VARIANT or VARIANT/STAGE (default: the latest log, with all its stages)",
    )
    parser.add_argument("--tail", type=int, metavar="N", help="show only the last N lines")


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.orchestration.logs import read_logs

    return read_logs(resolve_path(arguments.root), arguments.stage, arguments.tail)


def show(result: dict[str, Any]) -> None:
    print_lines(result["lines"])
    if result["note"]:
        logger.warning("%s", result["note"])
