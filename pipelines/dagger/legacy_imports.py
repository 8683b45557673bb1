"""Detects imports that releases up to 0.4.0 stored without applying the frames' EXIF orientation."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from infra.storage.files import get_scratch_directory, write_json
from pipelines.core.outputs import MANIFEST_FILE, Manifest
from pipelines.dagger.formats import Entry
from pipelines.dagger.source_frames import SAMPLE_FRAME_COUNT, check_frames
from prospect.embodiment import Camera
from prospect.errors import InputError
from prospect.files import read_json

logger = logging.getLogger(__name__)

NEW_RESULT_KEY = "unsuccessful"
"""A key that is in an import's result only if the import applied the EXIF orientation."""


def is_misoriented_output(output_directory: Path, entries: Sequence[Entry], camera: Camera) -> bool:
    """Whether `output_directory` is such an output of `entries`, in a frame that `sample_frames` may miss.

    If an earlier release made it, every frame is read, and the answer is cached on this machine.
    """
    if not _is_legacy_output(output_directory):
        return False
    frame_count = sum(len(entry.files) for entry in entries)
    if frame_count <= SAMPLE_FRAME_COUNT:
        return False
    cache_path = get_scratch_directory() / f"orientation-{output_directory.name}.json"
    if not cache_path.exists():
        stage_name = output_directory.parent.name
        logger.info("%s: checking %s imported frames, once.", stage_name, f"{frame_count:,}")
        write_json(cache_path, check_frames((file for entry in entries for file in entry.files), camera))
    return read_json(cache_path, bool)


def _is_legacy_output(output_directory: Path) -> bool:
    with suppress(InputError):  # There is no manifest, or a corrupt one that the runner reports.
        return NEW_RESULT_KEY not in read_json(output_directory / MANIFEST_FILE, Manifest).result
    return False
