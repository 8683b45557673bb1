"""Validates the frame files of an import, and converts them to the bytes that are stored."""

import functools
import random
from collections.abc import Iterable, Sequence

import numpy as np

from infra.storage.paths import parse_path
from infra.storage.prefetching import MAX_CONCURRENT_REQUESTS, prefetch_map
from pipelines.dagger.formats import Entry
from prospect.embodiment import Camera
from prospect.errors import InputError
from prospect.files import reject_lfs_pointer
from prospect.images import ImageDecoder, ImageError, encode_image

SAMPLE_FRAME_COUNT = 256
"""The number of frames that are validated at each start. The workers validate all of them."""


def read_frame(file: str, camera: Camera) -> bytes:
    """Return a frame's bytes unchanged or, if it has an EXIF orientation, as an upright PNG.

    Raises `InputError` if the file is corrupt, is a depth map, or does not have the size of `camera`.
    """
    content, needs_transpose = _read_valid_frame(file, camera)
    return (
        encode_image(np.asarray(ImageDecoder.open(content).decode_image()), "png")
        if needs_transpose
        else content
    )


def check_frames(files: Iterable[str], camera: Camera) -> bool:
    """Validate `files` as `read_frame` does, and return whether any has an EXIF orientation."""
    results = prefetch_map(
        functools.partial(_read_valid_frame, camera=camera),
        files,
        MAX_CONCURRENT_REQUESTS,
        MAX_CONCURRENT_REQUESTS,
    )
    return sum(needs_transpose for _, needs_transpose in results) > 0


def sample_frames(entries: Sequence[Entry]) -> list[str]:
    """Return about `SAMPLE_FRAME_COUNT` files, from as many entries as possible, with a fixed seed."""
    rng = random.Random(0)
    indices = sorted(rng.sample(range(len(entries)), min(SAMPLE_FRAME_COUNT, len(entries))))
    file_lists = [entries[index].files for index in indices]
    if sum(map(len, file_lists)) <= SAMPLE_FRAME_COUNT:
        return [file for files in file_lists for file in files]
    count_per_entry = SAMPLE_FRAME_COUNT // len(file_lists)
    return [file for files in file_lists for file in rng.sample(files, min(count_per_entry, len(files)))]


def _read_valid_frame(file: str, camera: Camera) -> tuple[bytes, bool]:
    """Return the file's content, and whether it must be transposed to be upright."""
    path = parse_path(file)
    try:
        content = path.read_bytes()
        decoder = ImageDecoder.open(content)
        decoder.verify_pixels()
        width, height = decoder.size
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror or error}.") from None
    except ImageError as error:
        reject_lfs_pointer(path)
        raise InputError(f"{file} {error}. Replace it with the complete colour frame.") from None
    if (width, height) != (camera.width, camera.height):
        note = " after its EXIF orientation is applied" if decoder.needs_transpose else ""
        raise InputError(
            f"{file} is {width} x {height}{note}, "
            f"but the declared camera is {camera.width} x {camera.height}."
        )
    return content, decoder.needs_transpose
