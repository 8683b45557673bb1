"""Reads a stored training trajectory as a result, so that the page and the video can replay it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from PIL import Image, ImageDraw, ImageFont

from infra.storage.paths import resolve_path
from infra.storage.sequences import SequenceStore
from infra.storage.tables import read_table_batches
from navigation.episodes import read_episodes
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY
from pipelines.core.outputs import Output
from pipelines.data.frame_datasets import FRAMES_DIRECTORY, TRAJECTORIES_FILE
from pipelines.data.frames import decode_frame
from pipelines.data.proposals import is_premature_stop
from pipelines.eval.names import make_unique_name
from pipelines.eval.report.rendering import compute_video_size, encode_video
from pipelines.eval.report.sources import attach_episodes, attach_scenes
from pipelines.eval.results import METRICS, EpisodeResult, EvalResult
from pipelines.rollout.rows import COLUMNS as ROLLOUT_COLUMNS
from pipelines.rollout.rows import format_episode_ids
from prospect.actions import Action
from prospect.errors import InputError

COLUMNS = *ROLLOUT_COLUMNS, "frames", "executed", "expert", "proposed", "goal_distances"
"""The last two are absent up to 0.5.0."""
CAPTION_LINE_HEIGHT = 20
"""In pixels. It is even, as H.264 needs."""


class Turn(NamedTuple):
    """The chunks of one turn, as action codes. `proposed` is the policy's, if it was stored."""

    expert: list[int]
    executed: list[int]
    proposed: list[int] | None
    is_premature_stop: bool


@dataclass
class Trajectory(EpisodeResult):
    """An episode of training data. It has no metrics, and an imported one has no poses."""

    turns: list[Turn] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    """The encoded frame of each turn, and then the frame that follows the last chunk."""


def read_trajectories(output: Output, episode_id: str) -> list[EvalResult]:
    """Return a result, named after its dataset, for each row of `output` that has `episode_id`.

    Raises `InputError` if there is none, or if one has no frames.
    """
    path = output.directory / TRAJECTORIES_FILE
    is_selected = pc.field("episode_id") == episode_id
    rows = [
        row for batch in read_table_batches(path, COLUMNS) for row in batch.filter(is_selected).to_pylist()
    ]
    if not rows:
        known_rows = [row for batch in read_table_batches(path, ["episode_id"]) for row in batch.to_pylist()]
        raise InputError(
            f"{output.directory} has no episode {episode_id}. It has {format_episode_ids(known_rows)}."
        )
    store = SequenceStore(output.directory / FRAMES_DIRECTORY)
    results: dict[str, EvalResult] = {}
    for row in rows:
        if row["frames"] not in store.index:
            cause = row.get("failure") or f"its outcome is {row['outcome']}"
            raise InputError(f"Episode {episode_id} of {output.directory} has no stored frames: {cause}.")
        trajectory = _convert_row(row, store.read(row["frames"], "image"))
        name = make_unique_name(row["dataset"], results)
        results[name] = EvalResult(name, [trajectory], conditions=output.manifest.made_from)
        if len(trajectory.poses):
            _attach_dataset(results[name], output, row["dataset"])
    return list(results.values())


def _convert_row(row: dict[str, Any], images: list[Any]) -> Trajectory:
    proposals = row.get("proposed") or [None] * len(row["executed"])
    turns = [
        Turn(label, chunk, proposal, proposal is not None and is_premature_stop(proposal, label))
        # A turn at which the planner failed has a proposal but no chunk.
        for label, chunk, proposal in zip(row["expert"], row["executed"], proposals, strict=False)
    ]
    actions = np.array([action for turn in turns for action in turn.executed])
    poses = np.array(row["poses"] or []).reshape(-1, 4)
    distances = np.full(len(poses), np.nan)
    if row.get("goal_distances"):  # They are measured only at the pose of each frame.
        distances[np.cumsum([0, *map(len, row["executed"])])] = row["goal_distances"]
    return Trajectory(
        row["episode_id"],
        dict.fromkeys(METRICS),
        steps=len(actions),
        scene=row["scene"],
        instruction=row["instruction"],
        start=poses[0].tolist() if len(poses) else None,
        outcome=row["outcome"],
        actions=actions,
        poses=poses,
        distances=distances,
        turns=turns,
        images=images,
    )


def _attach_dataset(result: EvalResult, output: Output, dataset: str) -> None:
    """Add the goal, the reference path and the scene, if the episodes of `dataset` can still be found."""
    for episodes_path, scenes_directory in _list_dataset_paths(output, dataset):
        with suppress(InputError):
            attach_episodes(result, read_episodes(episodes_path))
            attach_scenes(result, scenes_directory)
            return


def _list_dataset_paths(output: Output, dataset: str) -> Iterator[tuple[Path, Path]]:
    recipe = output.manifest.recipe or {}
    files = recipe.get("data", {}).get(dataset)
    if files:
        data_root = resolve_path(recipe.get("data_root", "."))
        yield resolve_path(files["episodes"], data_root), resolve_path(files["scenes"], data_root)
    for path in sorted((output.directory.parent.parent / dataset).glob(f"*/{EPISODES_FILE}")):
        yield path, path.parent / SCENES_DIRECTORY


def encode_trajectory_video(trajectory: Trajectory, has_captions: bool) -> bytes:
    """Return an MP4 of the stored frames. Each is repeated for every action of its turn.

    With `has_captions`, the chunks of the turn are written below its frame.
    """
    has_proposals = any(turn.proposed is not None for turn in trajectory.turns)

    def iterate_frames() -> Iterator[np.ndarray]:
        for index, turn in enumerate([*trajectory.turns, None]):
            image = Image.fromarray(decode_frame(trajectory.images[min(index, len(trajectory.images) - 1)]))
            image = image.resize(compute_video_size(*image.size), Image.Resampling.NEAREST)
            if has_captions:
                image = _add_caption(image, index, turn, has_proposals)
            yield from [np.asarray(image)] * (len(turn.executed) if turn else 1)

    return encode_video(iterate_frames())


def _add_caption(image: Image.Image, index: int, turn: Turn | None, has_proposals: bool) -> Image.Image:
    canvas = Image.new("RGB", (image.width, image.height + (3 + has_proposals) * CAPTION_LINE_HEIGHT))
    canvas.paste(image)
    lines = [("end", "")]
    if turn:
        chunks = {"expert": turn.expert, "policy": turn.proposed, "executed": turn.executed}
        lines = [("turn", str(index + 1))]
        for title, chunk in chunks.items():
            if chunk is not None:
                lines.append((title, ", ".join(Action(code).name.lower() for code in chunk)))
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(14)
    for line_index, (title, text) in enumerate(lines):
        top = image.height + line_index * CAPTION_LINE_HEIGHT
        draw.text((8, top), title, "silver", font)
        draw.text((80, top), text, "white", font)
    return canvas
