"""Frames of videos, frame directories and images, at the size of the robot's camera."""

import io
import itertools
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from PIL import Image, ImageOps

from infra.storage.paths import parse_path
from pipelines.data.frame_names import SUFFIXES, has_irregular_names, list_frames, sort_frame_names
from prospect.embodiment import Camera
from prospect.images import ImageDecoder, ImageDepthError, ImageError, encode_image

DECODING_ERRORS = OSError, av.FFmpegError, IndexError, ImageError


def read_frames(path: Path, max_count: int, camera: Camera) -> list[bytes]:
    """Return up to `max_count` evenly spaced frames of `path` as JPEG, including the first and the last.

    Returns an empty list if the file is corrupt.
    """
    size = camera.width, camera.height
    try:
        return [
            encode_image(np.asarray(image.resize(size, Image.Resampling.BICUBIC)), "jpeg")
            for image in _decode_images(path, max_count)
        ]
    except DECODING_ERRORS:
        return []


def _decode_images(path: Path, max_count: int) -> Iterable[Image.Image]:
    if path.is_dir():
        files = list_frames(str(path))
        return (_decode_image(parse_path(files[index])) for index in _select_evenly(len(files), max_count))
    if path.suffix.lower() in SUFFIXES:
        return [_decode_image(path)]
    return _decode_video(path.read_bytes(), max_count)


def _select_evenly(total_count: int, max_count: int) -> list[int]:
    return np.linspace(0, total_count - 1, min(max_count, total_count)).round().astype(int).tolist()


def _decode_image(path: Path) -> Image.Image:
    return ImageDecoder.open(path.read_bytes()).decode_image()


def _decode_video(content: bytes, max_count: int) -> Iterator[Image.Image]:
    # Headers often misstate the length, and packets are counted without decoding.
    with av.open(io.BytesIO(content), "r") as video:
        corrupt_flags = [packet.is_corrupt for packet in video.demux(video=0) if packet.size]
    if any(corrupt_flags):  # A truncated file would otherwise decode as a shorter clip.
        return
    selected_indices = set(_select_evenly(len(corrupt_flags), max_count))
    with av.open(io.BytesIO(content), "r") as video:
        for index, frame in enumerate(video.decode(video=0)):
            if index in selected_indices:
                image = ImageOps.flip(frame.to_image()) if _is_mirrored(frame) else frame.to_image()
                yield image.rotate(frame.rotation, expand=True)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """Whether the display matrix has a reflection, which `frame.rotation` leaves out."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return False
    xx, xy, _, yx, yy = struct.unpack_from("5i", bytes(matrix))
    determinant = xx * yy - xy * yx
    return determinant < 0


def was_misread(path: Path) -> bool:
    """Whether releases up to 0.4.0 stored wrong frames of `path`, so that their output must not be reused.

    They sorted names by their integers, clipped 16-bit images to white, and ignored a video's reflection.
    """
    try:
        if path.suffix.lower() in SUFFIXES:
            ImageDecoder.open(path.read_bytes())
            return False
        if not path.is_file():
            names = [child.name for child in path.iterdir()]
            return has_irregular_names(names) or was_misread(path / sort_frame_names(names)[0])
        with path.open("rb") as file, av.open(file, "r") as video:
            return any(map(_is_mirrored, itertools.islice(video.decode(video=0), 1)))
    except DECODING_ERRORS as error:
        return isinstance(error, ImageDepthError)
