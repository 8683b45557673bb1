"""Replay an evaluated episode or a training trajectory, as a page or a video"""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from infra.storage.files import write_bytes
from infra.storage.paths import resolve_path
from pipelines.cli import result_arguments
from pipelines.core.installation import RENDERING_MODULES, require_training
from pipelines.core.outputs import Output
from prospect.errors import InputError

if TYPE_CHECKING:
    from pipelines.eval.report.rendering import RenderedMedia
    from pipelines.eval.results import EvalResult


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "results",
        metavar="RESULTS",
        help="an evaluation's directory, the root of a run, or a demonstrations, dagger or import output",
    )
    parser.add_argument("episode", metavar="ID", help="the ID of the episode")
    parser.add_argument(
        "--out", required=True, metavar="FILE", help=".html, with the map and the actions, or .mp4"
    )
    result_arguments.add_selection_arguments(parser)
    result_arguments.add_rescoring_argument(parser)
    result_arguments.add_rendering_arguments(parser)


def run(arguments: Namespace) -> dict[str, Any]:
    require_training(*RENDERING_MODULES)
    from pipelines.eval.report.sources import find_output
    from pipelines.eval.report.webpage import render_webpage

    file = result_arguments.resolve_destination(arguments.out, [".html", ".mp4"])
    is_video = file.suffix == ".mp4"
    output = find_output(resolve_path(arguments.results))
    if output and output.manifest.product == "trajectories":
        results, media = _render_trajectory(output, is_video, arguments)
    else:
        results, media = _render_evaluation(is_video, arguments)
    if is_video:
        write_bytes(file, *media.videos.values())
    else:
        write_bytes(file, render_webpage(f"Episode {arguments.episode}", [], results, media, {}).encode())
    return {"file": str(file)}


def show(result: dict[str, Any]) -> None:
    print(result["file"])


def _render_evaluation(is_video: bool, arguments: Namespace) -> tuple[list["EvalResult"], "RenderedMedia"]:
    """Render the episode in each result from its stored poses."""
    from navigation.simulators import SimulatorSettings
    from pipelines.eval.report import rendering

    results = [
        dataclasses.replace(result, episodes=[episode])
        for result in result_arguments.read_selected_results([arguments.results], arguments)
        for episode in result.episodes
        if episode.id == arguments.episode
    ]
    video_episodes = rendering.select_video_episodes(results, 0, [arguments.episode])
    if is_video:
        result_arguments.get_single_result(results)
    requests = rendering.plan_render_requests(results, video_episodes)
    media = rendering.render_media(SimulatorSettings(python=arguments.python), False, requests)
    if media.videos.keys() != video_episodes:
        raise InputError(media.problems[0] if media.problems else rendering.NO_SCENES)
    return results, media


def _render_trajectory(
    output: Output, is_video: bool, arguments: Namespace
) -> tuple[list["EvalResult"], "RenderedMedia"]:
    """Encode the trajectory's stored frames. Only the page's floor map needs the scene."""
    from navigation.simulators import SimulatorSettings
    from pipelines.eval.report import rendering
    from pipelines.eval.report.trajectories import Trajectory, encode_trajectory_video, read_trajectories

    if arguments.success_distance is not None:
        raise InputError("--success-distance rescores evaluations, not training trajectories. Remove it.")
    results = result_arguments.select_results(read_trajectories(output, arguments.episode), arguments)
    if is_video:
        result_arguments.get_single_result(results)
    mapped_results = [result for result in results if len(result.episodes[0].poses) and not is_video]
    requests = rendering.plan_render_requests(mapped_results, set())
    media = rendering.render_media(SimulatorSettings(python=arguments.python), False, requests)
    for result in results:
        (trajectory,) = result.episodes
        assert isinstance(trajectory, Trajectory)
        media.videos[result.name, trajectory.id] = encode_trajectory_video(trajectory, has_captions=is_video)
    return results, media
