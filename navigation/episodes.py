"""Episodes, and the VLN-CE files that hold them: `{split}.json.gz` and `{split}_gt.json.gz`."""

import collections
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired

from pydantic import FiniteFloat
from typing_extensions import TypedDict

from navigation.geometry import Point, Pose, compute_bearing, wrap_angle
from prospect.actions import Action
from prospect.errors import InputError, format_bullets
from prospect.files import read_text_prefix
from prospect.instructions import find_encoding_problem, find_instruction_problem
from prospect.json_stream import stream_field, stream_mapping

MAX_TILT_DEGREES = 1.0
"""Largest accepted angle between a start rotation's up axis and the vertical. Only the yaw is simulated."""


@dataclass(frozen=True)
class Episode:
    """One navigation task: an instruction to follow from a start pose to any of the goals."""

    id: str
    scene: str
    """The scene file, relative to the scenes directory."""
    instruction: str
    start: Pose
    goals: tuple[Point, ...]
    reference_path: tuple[Point, ...]
    locations: tuple[Point, ...] = ()
    """The reference for nDTW, from the `_gt` file: the start, then the position after each forward step."""
    language: str = "en"
    instruction_id: str | None = None
    """RxR's identifier, by which its leaderboard refers to the episode."""


_Position = tuple[FiniteFloat, FiniteFloat, FiniteFloat]


class _GoalRecord(TypedDict):
    position: _Position


class _InstructionRecord(TypedDict):
    instruction_text: str
    language: NotRequired[str]
    instruction_id: NotRequired[int | str]


class _EpisodeRecord(TypedDict):
    episode_id: int | str
    scene_id: str
    instruction: _InstructionRecord
    start_position: _Position
    start_rotation: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, z, w
    goals: NotRequired[list[_GoalRecord] | None]
    reference_path: NotRequired[tuple[_Position, ...] | None]


class GroundTruth(TypedDict):
    """An entry of a `_gt` file: the reference positions and action codes of one episode."""

    locations: tuple[_Position, ...]
    actions: list[int]


def get_ground_truth_path(path: Path) -> Path:
    """Return the path of the `_gt` file that belongs to the episode file `path`."""
    stem, json_suffix, compression_suffix = path.name.rpartition(".json")
    return path.with_name(f"{stem}_gt{json_suffix}{compression_suffix}")


def find_scene(scenes_directory: Path, scene: str) -> Path:
    """Return the file of `scene`, an `Episode.scene`, or `scenes_directory / scene` if none exists.

    HM3D's files may end in `.basis.glb` and be under `train/`, regardless of the episodes' spelling.
    """
    plain_name = scene.replace(".basis.glb", ".glb").replace("hm3d/train/", "hm3d/")
    plain_names = [plain_name, plain_name.replace("hm3d/", "hm3d/train/", 1)]
    basis_names = [name.removesuffix(".glb") + ".basis.glb" for name in plain_names]
    for name in scene, *plain_names, *basis_names:
        if (scenes_directory / name).is_file():
            return scenes_directory / name
    return scenes_directory / scene


def read_episodes(
    path: Path, ground_truth_path: Path | None = None, languages: Sequence[str] = ()
) -> list[Episode]:
    """Return the episodes of the file `path`, as `stream_episodes` selects and validates them.

    With `ground_truth_path`, each has its `locations`.
    """
    episodes = list(stream_episodes(path, languages))
    return attach_ground_truth(episodes, ground_truth_path) if ground_truth_path else episodes


def stream_episodes(
    path: Path, languages: Sequence[str] = (), strip_instructions: bool = True
) -> Iterator[Episode]:
    """Yield the episodes of the file `path`, then raise `InputError` if any was invalid.

    Non-empty `languages` selects those languages; `en` also matches `en-US` and `en-IN`. `strip_instructions`
    removes the whitespace around each instruction.
    """

    def is_selected(language: str) -> bool:
        return not languages or language in languages or language.partition("-")[0] in languages

    reject_discrete_episodes(path)
    id_counts = collections.Counter[str]()
    file_languages = set()
    problems: list[str] = []
    for record in stream_field(path, "episodes", _EpisodeRecord):
        episode = _parse_episode(record, strip_instructions)
        id_counts[episode.id] += 1
        file_languages.add(episode.language)
        if not is_selected(episode.language):
            continue
        problem = _find_record_problem(record)
        if problem:
            problems.append(f"episode {_escape_surrogates(episode.id)}: {problem}")
        else:
            yield episode
    if problems:
        raise InputError(f"{path} has invalid episodes. Correct or remove them:{format_bullets(problems, 5)}")
    if not id_counts:
        raise InputError(f"{path} has no episodes.")
    duplicate_ids = [episode_id for episode_id, count in id_counts.items() if count > 1]
    if duplicate_ids:
        raise InputError(f"{path} uses these episode ids more than once:{format_bullets(duplicate_ids, 5)}")
    if not any(map(is_selected, file_languages)):
        raise InputError(
            f"{path} has no episodes in {', '.join(languages)}. It has {', '.join(sorted(file_languages))}."
        )


def reject_discrete_episodes(path: Path) -> None:
    """Raises `InputError` if `path` holds R2R or RxR paths on the navigation graph, which have no poses."""
    content = read_text_prefix(path)
    keys = set(re.findall(r'"(\w+)"\s*:', content))
    if {"scan", "heading"} <= keys and keys.isdisjoint({"episodes", "start_position"}):
        dataset = "RxR" if "instruction_id" in keys else "R2R"
        raise InputError(
            f"{path} is discrete {dataset}: its paths are viewpoints of a navigation graph, not positions. "
            f"The VLN-CE release of {dataset} is needed, whose files have `episodes` with a `start_position`."
        )


def _find_record_problem(record: _EpisodeRecord) -> str | None:
    instruction = record["instruction"]
    problem = find_instruction_problem(instruction["instruction_text"])
    if problem:
        return f"its instruction {problem}"
    string_fields = {
        "episode_id": record["episode_id"],
        "scene_id": record["scene_id"],
        "instruction_id": instruction.get("instruction_id"),
        "language": instruction.get("language"),
    }
    for field_name, value in string_fields.items():
        problem = find_encoding_problem(value) if isinstance(value, str) else None
        if problem:
            return f"its {field_name} {problem}"
    return _find_rotation_problem(record["start_rotation"])


def _find_rotation_problem(rotation: tuple[float, float, float, float]) -> str | None:
    x, y, z, w = rotation
    if not any(rotation):
        return "its start_rotation is all zeros, which is not a rotation"
    tilt_degrees = math.degrees(2 * math.atan2(math.hypot(x, z), math.hypot(y, w)))
    if tilt_degrees <= MAX_TILT_DEGREES:
        return None
    return (
        f"its start_rotation is not about the vertical axis, +Y: it tilts by {tilt_degrees:.0f} degrees, "
        f"and the limit is {MAX_TILT_DEGREES:g}. A quaternion's order must be x, y, z, w"
    )


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _parse_episode(record: _EpisodeRecord, strip_instruction: bool) -> Episode:
    _, y, _, w = record["start_rotation"]
    instruction = record["instruction"]
    text = instruction["instruction_text"]
    return Episode(
        id=str(record["episode_id"]),
        scene=record["scene_id"].removeprefix("data/scene_datasets/"),
        instruction=text.strip() if strip_instruction else text,
        start=(*record["start_position"], 2 * math.atan2(y, w)),
        goals=tuple(goal["position"] for goal in record.get("goals") or ()),
        reference_path=record.get("reference_path") or (),
        language=instruction.get("language", "en"),
        instruction_id=str(instruction["instruction_id"]) if "instruction_id" in instruction else None,
    )


def stream_ground_truth(ground_truth_path: Path) -> Iterator[tuple[str, GroundTruth]]:
    """Yield the episode id and the ground truth of each entry of a `_gt` file."""
    return stream_mapping(ground_truth_path, GroundTruth)


def attach_ground_truth(episodes: Iterable[Episode], ground_truth_path: Path) -> list[Episode]:
    """Return `episodes` with their `locations` from the `_gt` file at `ground_truth_path`.

    Raises `InputError` if the file lacks an episode, or most of its entries have a different start pose.
    """
    episodes_by_id = {episode.id: episode for episode in episodes}
    is_consistent = {}
    for episode_id, ground_truth in stream_ground_truth(ground_truth_path):
        episode = episodes_by_id.get(episode_id)
        if episode:
            episodes_by_id[episode_id] = replace(episode, locations=ground_truth["locations"])
            is_consistent[episode_id] = _is_first_step_consistent(episode.start, ground_truth)
    missing_ids = [episode_id for episode_id in episodes_by_id if episode_id not in is_consistent]
    if missing_ids:
        raise InputError(
            f"{ground_truth_path} belongs to another episode file. "
            f"It lacks these ids:{format_bullets(missing_ids, 5)}"
        )
    if 2 * sum(is_consistent.values()) < len(episodes_by_id):
        raise InputError(
            f"{ground_truth_path} was recorded from other starting poses than its episodes have, "
            "as when R2R v1-2 and v1-3 are mixed. Take both files from the same release."
        )
    return list(episodes_by_id.values())


def _is_first_step_consistent(start: Pose, ground_truth: GroundTruth) -> bool:
    """Return whether the leading turns, of R2R's or RxR's angle, face the second location."""
    if Action.FORWARD not in ground_truth["actions"] or len(ground_truth["locations"]) < 2:
        return True
    leading_turns = ground_truth["actions"][: ground_truth["actions"].index(Action.FORWARD)]
    net_left_turns = leading_turns.count(Action.LEFT) - leading_turns.count(Action.RIGHT)
    heading = compute_bearing(start[:3], ground_truth["locations"][1])
    yaws = [start[3] + net_left_turns * math.radians(turn_degrees) for turn_degrees in (15, 30)]
    return any(abs(wrap_angle(yaw - heading)) < 0.05 for yaw in yaws)


@dataclass(frozen=True)
class SolvedEpisode:
    """An episode with the action codes that solve it."""

    episode: Episode
    actions: list[int]
    geodesic: float
    """The geodesic distance in metres from the start to the goal."""


def write_episodes(path: Path, solved: Sequence[SolvedEpisode]) -> None:
    """Write `solved` to the episode file `path` and its `_gt` file, numbering the episodes from 1."""
    numbered = list(enumerate(solved, 1))
    records = (
        json.dumps(_build_episode_record(number, item.episode, item.geodesic)) for number, item in numbered
    )
    ground_truths = (
        f'"{number}": {json.dumps(_build_ground_truth_record(item))}' for number, item in numbered
    )
    _write_gzipped_json(path, '{"episodes": [', records, '], "instruction_vocab": {"word_list": []}}')
    _write_gzipped_json(get_ground_truth_path(path), "{", ground_truths, "}")


def _build_ground_truth_record(solved: SolvedEpisode) -> dict[str, Any]:
    forward_step_count = solved.actions.count(Action.FORWARD)
    return {
        "locations": solved.episode.locations,
        "actions": solved.actions,
        "forward_steps": forward_step_count,
    }


def _build_episode_record(number: int, episode: Episode, geodesic: float) -> dict[str, Any]:
    *position, yaw = episode.start
    return {
        "episode_id": number,
        "trajectory_id": number,
        "scene_id": episode.scene,
        "start_position": position,
        "start_rotation": [0.0, math.sin(yaw / 2), 0.0, math.cos(yaw / 2)],
        "goals": [{"position": goal, "radius": 3.0} for goal in episode.goals],
        "reference_path": episode.reference_path,
        "info": {"geodesic_distance": geodesic},
        "instruction": {"instruction_text": episode.instruction},
    }


def _write_gzipped_json(path: Path, prefix: str, entries: Iterable[str], suffix: str) -> None:
    compressor = zlib.compressobj(level=4, wbits=31)  # This gzip header has no file name or date.
    separated_entries = (f", {entry}" if index else entry for index, entry in enumerate(entries))
    with path.open("wb") as file:
        for text in itertools.chain([prefix], separated_entries, [suffix]):
            file.write(compressor.compress(text.encode()))
        file.write(compressor.flush())
