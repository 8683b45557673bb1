"""Summarise or compare results, from this or another codebase"""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra.storage.files import write_bytes, write_json
from infra.storage.paths import resolve_path
from pipelines.cli import result_arguments
from pipelines.config.stages.evaluation import DEFAULT_VIDEO_COUNT, SECTIONS
from pipelines.core.installation import RENDERING_MODULES, require_training
from prospect.errors import InputError

if TYPE_CHECKING:
    from pipelines.eval.report.training import StageOutputs
    from pipelines.eval.results import EvalResult

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULTS",
        help=f"{result_arguments.RESULTS_HELP}; also a train or dagger output",
    )
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        metavar="FILE",
        help=".html, .md, .tex, .csv or .json; may be repeated",
    )
    parser.add_argument(
        "--table",
        action="append",
        choices=[*SECTIONS, "episodes"],
        help="show only this table after the results; may be repeated",
    )
    parser.add_argument(
        "--videos",
        type=int,
        default=DEFAULT_VIDEO_COUNT,
        metavar="COUNT",
        help="videos in the HTML page (default: %(default)s)",
    )
    parser.add_argument(
        "--video",
        action="append",
        default=[],
        metavar="ID",
        help="also render a video of this episode; may be repeated",
    )
    result_arguments.add_selection_arguments(parser)
    result_arguments.add_rescoring_argument(parser)
    result_arguments.add_rendering_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    from pipelines.eval.report.formats import FORMATS
    from pipelines.eval.report.sources import find_training_outputs
    from pipelines.eval.report.summary import summarise_results
    from pipelines.eval.report.tables import build_tables
    from pipelines.eval.report.training import find_training_stages

    files = [
        result_arguments.resolve_destination(text, [".html", ".json", *FORMATS]) for text in arguments.out
    ]
    if arguments.video and not any(file.suffix == ".html" for file in files):
        raise InputError("--video adds a video to the page. Add --out FILE.html, or remove --video.")
    training_outputs = {text: find_training_outputs(resolve_path(text)) for text in arguments.results}
    result_paths = [text for text in arguments.results if not training_outputs[text]]
    results = result_arguments.read_selected_results(result_paths, arguments)
    stages = find_training_stages(
        results, [output for group in training_outputs.values() for output in group]
    )
    summary = summarise_results(results, stages, arguments.table or SECTIONS)
    report = summary
    if len(results) == 1:
        report = summary["results"][0] | {
            key: summary[key] for key in ("training", "dagger") if key in summary
        }
    for file in files:
        if file.suffix == ".json":
            write_json(file, report)
        elif file.suffix == ".html":
            _write_page(file, summary, results, stages, arguments)
        else:
            write_bytes(file, FORMATS[file.suffix](build_tables(summary)).encode())
        logger.info("Wrote %s", file)
    return report


def show(result: dict[str, Any]) -> None:
    from pipelines.eval.report.formats import print_tables
    from pipelines.eval.report.tables import build_tables

    print_tables(build_tables(result if "results" in result else result | {"results": [result]}))


def _write_page(
    file: Path,
    summary: dict[str, Any],
    results: list["EvalResult"],
    stages: "StageOutputs",
    arguments: Namespace,
) -> None:
    require_training(*RENDERING_MODULES)
    from navigation.simulators import SimulatorSettings
    from pipelines.eval.report import rendering
    from pipelines.eval.report.tables import build_tables
    from pipelines.eval.report.webpage import render_webpage

    video_episodes = rendering.select_video_episodes(results, max(arguments.videos, 0), arguments.video)
    requests = rendering.plan_render_requests(results, video_episodes)
    media = rendering.render_media(SimulatorSettings(python=arguments.python), False, requests)
    if media.problems:
        logger.warning("Some pictures are missing: %s", media.problems[0])
    write_bytes(file, render_webpage(file.stem, build_tables(summary), results, media, stages).encode())
