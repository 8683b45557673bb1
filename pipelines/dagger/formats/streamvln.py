"""StreamVLN's and SimpleVLN's trajectories: annotation files, and a frame for each action in `VIDEO/rgb/`."""

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field, field_validator

from infra.storage.lazy import spill_to_disk
from infra.storage.listing_cache import ListingCache
from pipelines.config.stages.base import StringList
from pipelines.dagger.annotation_files import find_annotation_files
from pipelines.dagger.formats import Entry, Listing, select_frame_indices
from pipelines.data.frame_names import has_irregular_names, sort_frame_names
from prospect.actions import MOVES, Action
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import hash_file, is_json_lines, read_json_lines
from prospect.instructions import find_instruction_problem
from prospect.json_stream import stream_list
from prospect.settings import hash_json

PRIORITY = -1
IMAGES_PREFIX = "images/"
"""Starts `video` in StreamVLN's files. SimpleVLN's tools read either layout with either form."""


class Annotation(BaseModel):
    """One trajectory in an annotation file."""

    id: int | str
    video: str
    instructions: StringList = Field(
        min_length=1, validation_alias=AliasChoices("instructions", "instruction")
    )
    actions: list[int]
    """A placeholder -1, and then the action that led to each later frame. The final STOP is optional."""
    executed_actions: list[int] | None = Field(default=None, min_length=1)
    """SimpleVLN's DAgger: every action, including the last. It takes precedence over `actions`."""
    terminal_action: Action = Action.STOP
    """SimpleVLN's DAgger: the action that follows `actions`. It is a move if the step limit was reached."""

    @field_validator("actions")
    @classmethod
    def _check_actions(cls, actions: list[int]) -> list[int]:
        if actions[:1] != [-1] or not set(_strip_stops(actions[1:])) <= set(MOVES):
            raise ValueError("actions must be -1, then only 1, 2 and 3, and then optionally 0 for STOP")
        return actions

    @field_validator("executed_actions")
    @classmethod
    def _check_executed_actions(cls, actions: list[int] | None) -> list[int] | None:
        if not set(_strip_stops(actions or [])) <= set(MOVES):
            raise ValueError("executed_actions must be only 1, 2 and 3, and then optionally 0 for STOP")
        return actions

    def get_actions(self) -> bytes:
        """Return the actions from the first frame on. They end in one STOP, unless the episode timed out."""
        actions = self.executed_actions or [*self.actions[1:], self.terminal_action]
        moves = _strip_stops(actions)
        return bytes(actions[: len(moves) + 1])

    def get_max_frame_count(self) -> int:
        """Return the most frames allowed. A stored STOP may be followed by a repeat of the last frame."""
        return len(self.executed_actions) + 1 if self.executed_actions else len(self.actions)


def _strip_stops(actions: list[int]) -> list[int]:
    end = len(actions)
    while end and actions[end - 1] == Action.STOP:
        end -= 1
    return actions[:end]


def read(directory: Path, _: Embodiment) -> Listing | None:
    """List the trajectories in `directory`. Returns None if it has no annotation file."""
    annotation_files = find_annotation_files(directory)
    return read_annotations(annotation_files, directory) if annotation_files else None


def read_annotations(annotation_files: Sequence[Path], frame_directory: Path) -> Listing:
    """Read `annotation_files` as one dataset, whose `video` paths start from `frame_directory`."""
    listing_cache = ListingCache(frame_directory)
    unfinished_count = 0
    corrected_count = 0  # Trajectories that releases up to 0.4.0 may have read differently.

    def read_entries() -> Iterator[Entry]:
        nonlocal unfinished_count, corrected_count
        for annotation in _stream_annotations(annotation_files):
            actions = annotation.get_actions()
            directory, names = _find_frames(frame_directory, annotation.video, listing_cache)
            corrected_count += has_irregular_names(names) or list(actions) != [*annotation.actions[1:], 0]
            if actions[-1] == Action.STOP:
                yield _build_entry(annotation, actions, directory, sort_frame_names(names))
            else:
                unfinished_count += 1

    entries = spill_to_disk(read_entries())
    if not entries:
        raise InputError(f"{annotation_files[0]} has no trajectories that end in STOP.")
    checksums = list(map(hash_file, annotation_files))
    checksum = checksums[0]
    if corrected_count or len(checksums) > 1:
        checksum = hash_json(checksums, corrected_count)
    return Listing(entries, checksum, unfinished_count, listing_cache)


def _stream_annotations(files: Sequence[Path]) -> Iterator[Annotation]:
    """Yield each trajectory once, although a resumed collection can write it to two ranks' files."""
    first_occurrences: dict[str, tuple[Path, int]] = {}
    for file in dict.fromkeys(files):
        read_records = read_json_lines if is_json_lines(file) else stream_list
        for annotation in read_records(file, Annotation):
            for instruction in annotation.instructions:
                problem = find_instruction_problem(instruction)
                if problem:
                    raise InputError(f"In {file}, an instruction of {annotation.video} {problem}.")
            if len(files) > 1:
                content_hash = hash((annotation.get_actions(), *annotation.instructions))
                first_file, first_hash = first_occurrences.setdefault(annotation.video, (file, content_hash))
                if first_file != file and first_hash != content_hash:
                    raise InputError(
                        f"{first_file} and {file} give different actions or instructions for "
                        f"{annotation.video}. Set `annotations` to the files of one collection run."
                    )
                if first_file != file:
                    continue
            yield annotation


def _find_frames(root: Path, video: str, listing_cache: ListingCache) -> tuple[str, list[str]]:
    """Return the directory of a trajectory's frames, and the file names in it."""
    has_prefix = video.startswith(IMAGES_PREFIX)
    alternative = video.removeprefix(IMAGES_PREFIX) if has_prefix else IMAGES_PREFIX + video
    for candidate in video, alternative:
        directory = posixpath.join(str(root), candidate, "rgb")
        names = listing_cache.list_names(directory)
        if names:
            break
    return directory, names


def _build_entry(annotation: Annotation, actions: bytes, directory: str, frame_names: list[str]) -> Entry:
    files = []
    if len(actions) <= len(frame_names) <= annotation.get_max_frame_count():
        files = [f"{directory}/{frame_names[index]}" for index in select_frame_indices(len(actions))]
    instructions = [text.strip() for text in annotation.instructions]
    return Entry(str(annotation.id), annotation.video, instructions, actions, len(frame_names), files)
