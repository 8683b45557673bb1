import math
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from benchmarks import drift
from model.config import Cut3rConfig
from model.encoders.cut3r.files import select_feature_weights
from model.encoders.cut3r.network import Cut3r, Cut3rState, build_grid_positions, build_state_positions
from model.layers import Rope
from model.preprocess import preprocess_cut3r, preprocess_siglip
from tests.support import DATA, load_json

DATA_DIRECTORY = DATA / "cut3r"
TOLERANCE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def golden():
    return load_file(DATA_DIRECTORY / "golden.safetensors")


@pytest.fixture(scope="module")
def cut3r():
    model = Cut3r(Cut3rConfig(weights="random", **load_json(DATA_DIRECTORY / "tiny.json")))
    model.load_state_dict(select_feature_weights(load_file(DATA_DIRECTORY / "tiny.safetensors")))
    return model.requires_grad_(False)


def build_initial_state(cut3r, stream_count):
    return Cut3rState(*(torch.cat([field] * stream_count) for field in cut3r.start()))


def run_cut3r(cut3r, images, state):
    """Return p'_t, F_t and the next state for preprocessed `images`, [streams, 3, height, width]."""
    column_count = images.shape[3] // cut3r.config.patch_size
    return cut3r.decode_frame(cut3r.encode_images(images), column_count, state)


def test_cut3r_stream_matches_golden(cut3r, golden):
    state = build_initial_state(cut3r, golden["images"].shape[1])
    assert_close(state.tokens, golden["state_init"], **TOLERANCE)
    for turn, images in enumerate(golden["images"]):
        pose, patches, state = run_cut3r(cut3r, images, state)
        actual = {"pose_token": pose, "patch_tokens": patches, "state": state.tokens, "memory": state.memory}
        for name, tensor in (actual | {"encoder": cut3r.encode_images(images)}).items():
            assert_close(tensor, golden[name][turn], **TOLERANCE)


def test_cut3r_batch_of_new_and_running_streams_matches_golden(cut3r, golden):
    images = golden["images"][:, :1]
    *_, running_state = run_cut3r(cut3r, images[0], cut3r.start())
    state = Cut3rState(*map(torch.cat, zip(running_state, cut3r.start(), strict=True)))
    _, patches, _ = run_cut3r(cut3r, torch.cat([images[1], images[0]]), state)
    assert_close(patches, golden["patch_tokens"][[1, 0], 0], **TOLERANCE)


def test_rope_negative_positions_matches_golden(cut3r, golden):
    assert golden["rope.positions"].min() == -1
    for heads, positions, expected in zip(
        *(golden[f"rope.{suffix}"] for suffix in ("input", "positions", "output")), strict=True
    ):
        assert_close(
            Rope(positions, heads.shape[-1], cut3r.config.rope_base)(heads[None])[0], expected, **TOLERANCE
        )


def test_cut3r_positions_match_golden(cut3r, golden):
    columns = golden["images"].shape[-1] // cut3r.config.patch_size
    assert (
        build_grid_positions(len(golden["patch_positions"]), columns).tolist()
        == golden["patch_positions"].tolist()
    )
    assert build_state_positions(cut3r.config.state_size).tolist() == golden["state_positions"].tolist()
    assert [int(build_state_positions(count)[:, 1].max()) + 1 for count in (20, 28, 768)] == [4, 6, 28]


@pytest.mark.parametrize("manifest", ["keys_512_dpt.json", "keys_224_linear.json"])
def test_cut3r_full_size_has_released_keys(manifest):
    with torch.device("meta"):
        shapes = {
            name: list(tensor.shape)
            for name, tensor in Cut3r(Cut3rConfig(weights="random")).state_dict().items()
        }
    assert shapes == select_feature_weights(load_json(DATA_DIRECTORY / manifest))
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (978, 684_648_192)


@pytest.mark.parametrize(("size", "crop"), [(512, "none"), (224, "square")])
def test_cut3r_preprocessing_is_within_one_grey_level_of_pillow(size, crop):
    golden = load_file(DATA_DIRECTORY / "preprocess.safetensors")
    frame = torch.tensor(np.array(Image.open(DATA_DIRECTORY / "preprocess.png").convert("RGB")))
    (pixels,) = preprocess_cut3r(frame[None], size, crop, 16)
    assert list(pixels.shape) == golden[f"{size}.shape"].tolist()[-3:]
    errors = (pixels[:, ::7, ::7] - golden[f"{size}.sample"]).abs() * 127.5
    assert errors.max() < 1.001
    assert errors.mean() < 0.01
    assert_close(pixels.mean((1, 2)), golden[f"{size}.mean"].float(), **TOLERANCE)


def test_preprocess_cut3r_square_frame_crops_to_four_by_three():
    frames = torch.zeros(1, 300, 300, 3, dtype=torch.uint8)
    assert preprocess_cut3r(frames, 512, "none", 16).shape == (1, 3, 384, 512)


@pytest.mark.parametrize("size", [36, 384, 700])
def test_siglip_preprocessing_is_within_one_grey_level_of_pillow(size):
    image = Image.open(DATA_DIRECTORY / "preprocess.png").convert("RGB")
    expected = torch.tensor(np.array(image.resize((size, size), Image.Resampling.BICUBIC))).permute(2, 0, 1)
    errors = ((preprocess_siglip(torch.tensor(np.array(image))[None], size)[0] + 1) * 127.5 - expected).abs()
    assert errors.max() < 1.001
    assert errors.mean() < 0.01


@pytest.mark.integration
def test_cut3r_bfloat16_over_128_turns_stays_near_float32():
    errors = drift.run(Namespace(size="tiny"))
    for name in "features", "state":
        assert errors[f"{name}_error_turn_128"] < 1.25 * errors[f"{name}_error_turn_8"] < 0.01
    assert errors["pose_memory_error_turn_128"] < 0.04
