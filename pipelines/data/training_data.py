"""A checkpoint's `training_data.json`: the episodes and scenes that it and its ancestors were trained on.

Episodes are identified by scene, start position and instruction, because datasets reuse ids and scene names.
The file holds digests of the instructions and no local paths, so that it can be shared with the weights.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from infra.storage.files import write_bytes
from navigation.geometry import Point
from prospect.files import hash_file
from prospect.settings import hash_json

TRAINING_DATA_FILE = "training_data.json"
MAX_HORIZONTAL_OFFSET = 0.05
"""The horizontal distance in metres within which two start positions are equal."""
MAX_VERTICAL_OFFSET = 0.5
"""The vertical tolerance in metres. It is larger, because simulators disagree on the floor's height."""
_SCAN_PATTERN = re.compile(r"(?:^|/)(?:mp3d/|\d{5}-)([A-Za-z0-9]{11})/\1\.")
"""Matches the scene names of Matterport3D and HM3D, whose scan ids are globally unique."""


class SceneKey(NamedTuple):
    """The identity of a scene. A field that is not known is None."""

    mesh_checksum: str | None = None
    scan_id: str | None = None

    @staticmethod
    def from_file(name: str | None, file: Path | None) -> "SceneKey":
        """Identify the scene that episodes call `name`. `file` is its mesh, and need not exist."""
        match = _SCAN_PATTERN.search(name or "")
        mesh_checksum = hash_file(file)[:24] if file and file.is_file() else None
        return SceneKey(mesh_checksum, match and match[1])

    def is_same(self, other: "SceneKey") -> bool | None:
        """Return whether both are the same scene, or None if they have no known field in common."""
        comparisons = [left == right for left, right in zip(self, other, strict=True) if left and right]
        return any(comparisons) if comparisons else None


class EpisodeKey(NamedTuple):
    """The identity of an episode. It omits the heading, in which releases of R2R differ."""

    instruction_digest: str
    scene: SceneKey
    start: Point | None

    @staticmethod
    def from_episode(instruction: str, scene: SceneKey, start: Iterable[float] | None) -> "EpisodeKey":
        """Identify an episode. `start` is its start pose, or None for an imported trajectory."""
        instruction_digest = hash_json(instruction.casefold().split())[:16]
        if start is None:
            return EpisodeKey(instruction_digest, scene, None)
        x, y, z, *_ = (round(coordinate, 3) for coordinate in start)
        return EpisodeKey(instruction_digest, scene, (x, y, z))

    def is_same(self, other: "EpisodeKey") -> bool | None:
        """Return whether both are the same episode, or None if only their instructions can be compared."""
        is_same_scene = self.scene.is_same(other.scene)
        if self.instruction_digest != other.instruction_digest or is_same_scene is False:
            return False
        if self.start is None or other.start is None:
            return is_same_scene
        is_same_floor = abs(self.start[1] - other.start[1]) <= MAX_VERTICAL_OFFSET
        return is_same_floor and math.dist(self.start[::2], other.start[::2]) <= MAX_HORIZONTAL_OFFSET


class TrainingData(BaseModel):
    """The content of `training_data.json`."""

    format: Literal[1] = 1
    scenes: list[tuple[SceneKey, list[tuple[str, Point | None]]]] = []
    """Each scene, with the instruction digest and the start position of each episode in it."""
    gaps: list[str] = []
    """Why the checkpoint may have been trained on more than `scenes` lists. Empty if the list is complete."""
    selection: "TrainingData | None" = None
    """The episodes on which validation chose this checkpoint, or one that it started from, as the best."""

    @staticmethod
    def from_episodes(episodes: Iterable[EpisodeKey], gaps: Iterable[str] = ()) -> "TrainingData":
        """Group `episodes` by scene, without duplicates."""
        scenes: dict[SceneKey, dict[tuple[str, Point | None], None]] = {}
        for episode in episodes:
            scenes.setdefault(episode.scene, {})[episode.instruction_digest, episode.start] = None
        grouped = [(scene, list(entries)) for scene, entries in scenes.items()]
        return TrainingData(scenes=grouped, gaps=sorted(set(gaps)))

    @staticmethod
    def merge_records(parts: list["TrainingData"]) -> "TrainingData":
        """Return the union of `parts`."""
        episodes = (episode for part in parts for episode in part.iterate_episodes())
        merged = TrainingData.from_episodes(episodes, (gap for part in parts for gap in part.gaps))
        selections = [part.selection for part in parts if part.selection]
        merged.selection = TrainingData.merge_records(selections) if selections else None
        return merged

    def iterate_episodes(self) -> Iterable[EpisodeKey]:
        """Yield the key of every recorded episode."""
        for scene, entries in self.scenes:
            for instruction_digest, start in entries:
                yield EpisodeKey(instruction_digest, scene, start)

    def write(self, checkpoint_directory: Path) -> None:
        """Write this record into `checkpoint_directory`."""
        content = self.model_dump_json(exclude=None if self.selection else {"selection"})
        write_bytes(checkpoint_directory / TRAINING_DATA_FILE, content.encode())


def copy_training_data(source_directory: Path, destination_directory: Path) -> None:
    """Copy the record from a training stage's directory to a checkpoint that it exports, if there is one."""
    source = source_directory / TRAINING_DATA_FILE
    if source.is_file():
        write_bytes(destination_directory / TRAINING_DATA_FILE, source.read_bytes())
