"""The report as one HTML file, which loads nothing else."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from pipelines.eval.report.cells import Table
from pipelines.eval.report.charts import build_charts
from pipelines.eval.report.definitions import METRIC_DEFINITIONS
from pipelines.eval.report.rendering import MAP_CELL_METRES, NO_SCENES, VIDEO_FRAME_RATE, RenderedMedia
from pipelines.eval.report.summary import summarise_episode
from pipelines.eval.report.tables import format_selection_warning
from pipelines.eval.report.training import StageOutputs
from pipelines.eval.report.training_tables import TRAINING_TITLE
from pipelines.eval.report.trajectories import Trajectory
from pipelines.eval.results import EPISODE_KINDS, EpisodeResult, EvalResult

TRAJECTORY_KINDS = {"stopped": "stopped by the expert", "step_limit": "reached the step limit"}


def render_webpage(
    title: str,
    tables: Sequence[Table],
    results: Sequence[EvalResult],
    media: RenderedMedia,
    stages: StageOutputs,
) -> str:
    """Return the HTML of a page with `tables`, a viewer for the episodes of `results` and their `media`, and
    the curves of the trainings among `stages`.
    """
    map_indices = {floor_map: index for index, floor_map in enumerate(dict.fromkeys(media.maps.values()))}

    def serialize_episode(result: EvalResult, episode: EpisodeResult) -> dict[str, Any]:
        key = result.name, episode.id
        return summarise_episode(result, episode) | {
            **(_serialize_turns(episode) if isinstance(episode, Trajectory) else {}),
            "start": episode.start and [round(episode.start[axis], 2) for axis in (0, 2, 3)],
            "goals": _project_to_floor(episode.goals),
            "reference": _project_to_floor(episode.reference_path),
            "track": _encode_base64(_encode_track(episode)),
            "map": map_indices[media.maps[key]] if key in media.maps else None,
            "video": _encode_base64(media.videos.get(key, b"")),
        }

    content = {
        "kinds": list(EPISODE_KINDS.items()),
        "cell": MAP_CELL_METRES,
        "rate": VIDEO_FRAME_RATE,
        "maps": [floor_map._asdict() | {"png": _encode_base64(floor_map.png)} for floor_map in map_indices],
        "results": [
            {
                "name": result.name,
                "label": result.label,
                "conditions": result.conditions,
                "episodes": [serialize_episode(result, episode) for episode in result.episodes],
            }
            for result in results
        ],
        "trainings": [
            {
                "name": name,
                "steps": output.manifest.result["steps"],
                "bestStep": output.manifest.result.get("best", {}).get("step"),
                "charts": charts,
            }
            for name, output in stages.items()
            if (charts := build_charts(output))
        ],
    }
    problems = list(media.problems)
    if any(
        not result.scenes and any(len(episode.poses) for episode in result.episodes) for result in results
    ):
        problems.append(NO_SCENES)
    return _load_template().render(
        title=title,
        tables=tables,
        content=content,
        warnings=[warning for result in results for warning in _iterate_warnings(result)],
        render_problems=problems[:1],
        training_title=TRAINING_TITLE,
        direction_arrows={
            metric.title: " ↓" if metric.is_distance else " ↑" for metric in METRIC_DEFINITIONS.values()
        },
    )


def _iterate_warnings(result: EvalResult) -> Iterator[str]:
    if result.complete is False:
        yield f"{result.label} is not a complete evaluation."
    seen_count = result.count_overlap()["episodes_found"]
    if seen_count:
        yield f"{result.label} was evaluated on {seen_count:,} of its training episodes."
    selection_count = result.compute_metrics().get("selection_overlap")
    if selection_count:
        yield f"{result.label}: {format_selection_warning(selection_count)}"


def _serialize_turns(trajectory: Trajectory) -> dict[str, Any]:
    outcome = trajectory.outcome or ""
    return {
        "kind": TRAJECTORY_KINDS.get(outcome, outcome.replace("_", " ")),
        "turns": [turn._asdict() for turn in trajectory.turns],
    }


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html")


def _encode_track(episode: EpisodeResult) -> bytes:
    """Return nine int16 values per pose, which the page decodes only when it shows the episode.

    They are x and z from the start in cm, the yaw in mrad, the distance to the goal in cm, the next action,
    and each action's probability in thousandths. From the distance on, -1 is unknown.
    """
    poses = episode.poses
    if isinstance(episode, Trajectory) and not len(poses):
        poses = np.zeros((len(episode.actions) + 1, 4))
    track = np.full((len(poses), 9), -1.0)
    track[:, :2] = 100 * (poses[:, :3:2] - poses[:1, :3:2])
    track[:, 2] = 1000 * poses[:, 3]
    track[: len(episode.distances), 3] = 100 * episode.distances
    track[: len(episode.actions), 4] = episode.actions
    track[: len(episode.probabilities), 5:] = 1000 * episode.probabilities
    return np.where(np.isfinite(track), track, -1).round().clip(-32768, 32767).astype("<i2").tobytes()


def _project_to_floor(points: Sequence[Sequence[float]] | None) -> list[tuple[float, float]]:
    return [(round(point[0], 2), round(point[2], 2)) for point in points or ()]


def _encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
