"""Uploads of any size and encoding are converted to frames of the checkpoint's camera."""

import random

import numpy as np
import pytest
from fastapi import HTTPException
from PIL import ExifTags, Image

from pipelines.serve.images import read_upload
from tests.model.tiny import generate_frames
from tests.pipelines.serve.robots import ROBOT, encode_upload

(FRAME,) = generate_frames(1)
IMAGE = Image.fromarray(FRAME)
LARGE_IMAGE = IMAGE.resize((1280, 960), Image.Resampling.NEAREST)


def read_frame(content):
    return read_upload(content, ROBOT.camera, 2**25)


def encode_rotated_jpeg():
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    return encode_upload(LARGE_IMAGE.transpose(Image.Transpose.ROTATE_90), "jpeg", exif=tags)


@pytest.mark.parametrize(
    "content",
    [
        lambda: encode_upload(IMAGE.convert("RGBA")),
        lambda: encode_upload(IMAGE.quantize()),
        lambda: encode_upload(LARGE_IMAGE),
        lambda: encode_upload(LARGE_IMAGE, "jpeg", progressive=True),
        lambda: encode_upload(LARGE_IMAGE.convert("CMYK"), "jpeg"),
        lambda: encode_upload(np.pad(np.asarray(LARGE_IMAGE), [(0, 0), (320, 320), (0, 0)])),
        encode_rotated_jpeg,
    ],
    ids=["alpha", "palette", "large", "progressive", "CMYK", "wide", "rotated"],
)
def test_read_upload_with_other_encoding_returns_same_frame(content):
    frame = read_frame(content())
    assert (frame.shape, frame.dtype) == (FRAME.shape, np.uint8)
    assert abs(frame[5::10, 5::10].astype(int) - FRAME[5::10, 5::10]).max() <= 6


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (39, 31)])
def test_read_upload_accepts_any_size(size):
    assert np.array_equal(read_frame(encode_upload(Image.new("L", size, 77))), np.full_like(FRAME, 77))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "valid_content", [encode_upload(IMAGE.quantize()), encode_rotated_jpeg()], ids=["png", "jpeg"]
)
def test_read_upload_with_corrupt_file_returns_frame_or_4xx(valid_content):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(300):
        content = bytearray(valid_content)
        content[rng.randrange(min(len(content), 700))] = rng.randrange(256)
        try:
            outcomes.add(read_frame(bytes(content)).shape)
        except HTTPException as error:
            outcomes.add(error.status_code // 100)
    assert outcomes == {FRAME.shape, 4}
