"""Finds the annotation files of a trajectory directory in StreamVLN's or SimpleVLN's layout."""

import re
from collections import defaultdict
from pathlib import Path

from infra.storage.listing_cache import ListingCache
from prospect.errors import InputError, format_bullets
from prospect.files import read_text_prefix

DEFAULT_NAME = "annotations.json"
FILE_NAME = re.compile(r"(?P<version>annotations(_.+?)??)(_(?P<rank>\d+))?\.jsonl?(\.gz)?")
"""Matches `annotations_v1-3.json`, and one rank's file of a version, such as `annotations_actions_0.json`."""
RELEASE_DIRECTORY = "annotations"
"""SimpleVLN's release keeps the annotations of `ROOT/SET` in `ROOT/annotations/SET`."""


def find_annotation_files(directory: Path) -> list[Path]:
    """Return the files that describe the frames under `directory`, or an empty list.

    `annotations.json` takes precedence. Raises `InputError` if the choice is ambiguous or a rank is missing.
    """
    if (directory / DEFAULT_NAME).is_file():
        return [directory / DEFAULT_NAME]
    return _select_files(directory) or _select_files(directory.parent / RELEASE_DIRECTORY / directory.name)


def is_annotation_file(path: Path) -> bool:
    """Whether `path` holds trajectories, judging by its name or by the placeholder that starts `actions`."""
    return path.name == DEFAULT_NAME or bool(re.search(r'"actions"\s*:\s*\[\s*-1\b', read_text_prefix(path)))


def find_frame_directory(annotation_file: Path) -> Path:
    """Return the directory that the `video` paths in `annotation_file` start from, by the known layouts."""
    parent = annotation_file.parent
    release_frames = parent.parent.parent / parent.name
    if parent.parent.name == RELEASE_DIRECTORY and release_frames.is_dir():
        return release_frames
    return parent


def _select_files(directory: Path) -> list[Path]:
    names = sorted(ListingCache().list_names(str(directory)))
    matches = [match for match in map(FILE_NAME.fullmatch, names) if match]
    merged_files = [directory / match[0] for match in matches if not match["rank"]]
    if len({match["version"] for match in matches}) > 1 or len(merged_files) > 1:
        raise InputError(
            f"{directory} has several versions of its annotations. Set `annotations` to the files to import:"
            + format_bullets(match[0] for match in matches)
        )
    if merged_files:
        return merged_files
    files_by_rank = defaultdict(list)
    for match in matches:
        files_by_rank[int(match["rank"])].append(directory / match[0])
    missing_ranks = [rank for rank in range(len(files_by_rank)) if rank not in files_by_rank]
    if missing_ranks:
        raise InputError(
            f"{directory} has no annotation file of rank {missing_ranks[0]}. Restore it, or set "
            f"`annotations` to the files to import:{format_bullets(match[0] for match in matches)}"
        )
    return [file for rank in sorted(files_by_rank) for file in files_by_rank[rank]]
