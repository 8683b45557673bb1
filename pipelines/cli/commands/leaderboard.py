"""Write an evaluation as a submission to the R2R or the RxR leaderboard"""

import logging
from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.files import write_bytes
from pipelines.cli import result_arguments
from pipelines.eval.overlap import format_overlap
from prospect.errors import format_bullets

logger = logging.getLogger(__name__)

SUFFIXES = {"r2r": ".json", "rxr": ".jsonl"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("challenge", choices=list(SUFFIXES))
    parser.add_argument("results", metavar="RESULTS", help="an evaluation's directory")
    parser.add_argument("--out", required=True, metavar="FILE", help=".json for R2R, and .jsonl for RxR")
    result_arguments.add_selection_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.eval.report.leaderboards import find_violations, format_submission

    file = result_arguments.resolve_destination(arguments.out, [SUFFIXES[arguments.challenge]])
    result = result_arguments.get_single_result(
        result_arguments.read_selected_results([arguments.results], arguments)
    )
    write_bytes(file, format_submission(result, arguments.challenge).encode())
    violations = find_violations(result, arguments.challenge)
    if violations:
        logger.warning(
            "warning: it was made under settings that the challenge does not allow:%s",
            format_bullets(violations),
        )
    return {
        "file": str(file),
        "result": result.label,
        "episodes": len(result.episodes),
        "allowed": not violations,
        "violations": violations,
        "training_overlap": result.count_overlap(),
    }


def show(result: dict[str, Any]) -> None:
    caveat = "" if result["allowed"] else ", NOT under the challenge's settings"
    print("{file}: {episodes:,} episodes of {result}".format(**result) + caveat)
    print(format_overlap(result["training_overlap"]))
