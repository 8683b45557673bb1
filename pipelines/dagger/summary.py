"""Summarises the inputs of an `import` stage for `prospect inspect`."""

import statistics
from pathlib import Path
from typing import Any

from pipelines.dagger.annotation_files import find_frame_directory
from pipelines.dagger.formats import Listing, find_listing
from pipelines.dagger.formats.streamvln import read_annotations
from pipelines.data.session_recordings import find_recordings, read_recording, read_success_mark
from prospect.embodiment import Embodiment


def summarize_directory(directory: Path) -> dict[str, Any] | None:
    """Count the sessions or trajectories in `directory`. Returns None if no import format recognises it."""
    session_directories = find_recordings(directory)
    if session_directories:
        return _summarize_sessions(session_directories)
    listing = find_listing(directory, Embodiment())
    return _summarize_listing(listing) if listing else None


def summarize_annotation_file(path: Path) -> dict[str, Any]:
    """Count the trajectories in one annotation file of StreamVLN or SimpleVLN."""
    return _summarize_listing(read_annotations([path], find_frame_directory(path)))


def _summarize_listing(listing: Listing) -> dict[str, Any]:
    entries = list(listing.entries)
    return {
        "kind": "trajectory folder",
        "trajectories": len(entries),
        "instructions": sum(len(entry.instructions) for entry in entries),
        "mean_actions": round(statistics.fmean(len(entry.actions) for entry in entries), 2),
        "with_frames": sum(bool(entry.files) for entry in entries),
        "without_frames": sum(not entry.found for entry in entries),
        "with_a_wrong_number_of_frames": sum(bool(entry.found) and not entry.files for entry in entries),
        "unfinished": listing.unfinished,
    }


def _summarize_sessions(directories: list[Path]) -> dict[str, Any]:
    marks = [
        read_success_mark(directory)
        for directory in directories
        if read_recording(directory).is_stopped_by_model
    ]
    return {
        "kind": "sessions",
        "sessions": len(directories),
        "successful": marks.count(True),
        "failed": marks.count(False),
        "unmarked": marks.count(None),
        "unfinished": len(directories) - len(marks),
    }
