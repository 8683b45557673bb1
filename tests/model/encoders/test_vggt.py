import math
import os

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional
from torch.testing import assert_close

from model.cuda_graphs import EAGER_EXECUTOR
from model.encoders.infinite_vggt import InfiniteVggt
from model.encoders.vggt.files import read_vggt, select_feature_weights
from model.encoders.vggt.network import Vggt
from model.loading.initialization import init_spatial_encoder, resolve_spatial_config
from model.preprocess import preprocess_vggt
from model.vggt_config import VggtSizes
from prospect.errors import InputError, ProspectError
from tests.model.tiny import build_config
from tests.support import DATA, load_json

DATA_DIRECTORY = DATA / "vggt"
SIZES = load_json(DATA_DIRECTORY / "tiny.json")
WEIGHTS = DATA_DIRECTORY / "tiny.safetensors"
LAYERS = range(SIZES["depth"])
TOLERANCE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module")
def golden():
    return load_file(DATA_DIRECTORY / "golden.safetensors")


def load_network(network_class, **sizes):
    model = network_class(VggtSizes(**SIZES | sizes))
    model.load_state_dict(read_vggt(WEIGHTS))
    return model.requires_grad_(False)


def iterate_steps(model, golden, stream):
    """Each frame's output, and the state after it."""
    state = None
    for encoded in model.patch_embed(golden["images"][:, stream] / 255):
        output, state = model.step(encoded, state)
        yield output, state


def compute_outputs(model, golden):
    """Return the outputs of both golden streams, [frames, streams, tokens, 2 x width]."""
    return torch.stack(
        [torch.stack([output for output, _ in iterate_steps(model, golden, stream)]) for stream in (0, 1)],
        dim=1,
    )


def test_vggt_patch_embeddings_match_golden(golden):
    embedded = load_network(Vggt).patch_embed(golden["images"].flatten(0, 1) / 255)
    assert_close(embedded.flatten(1, 2), golden["dino"].flatten(0, 1), **TOLERANCE)


def test_vggt_prefix_outputs_match_golden(golden):
    assert_close(compute_outputs(load_network(Vggt), golden), golden["vggt.prefix"], **TOLERANCE)


@pytest.mark.parametrize("layer", LAYERS)
def test_vggt_and_infinite_vggt_each_layer_matches_golden(golden, layer):
    joint = compute_outputs(load_network(Vggt, layer=layer), golden)[
        -1
    ]  # Only the last frame has seen all the others.
    assert_close(joint, golden["vggt.joint"][-1, :, layer], **TOLERANCE)
    infinite = compute_outputs(load_network(InfiniteVggt, layer=layer), golden)
    assert_close(infinite, golden["infinite"][:, :, layer], **TOLERANCE)


def test_infinite_vggt_without_eviction_is_causal_attention(golden):
    assert_close(
        compute_outputs(load_network(InfiniteVggt, total_budget=10**6), golden), golden["causal"], **TOLERANCE
    )


def test_infinite_vggt_eviction_matches_golden(golden):
    model = load_network(InfiniteVggt)
    for stream in 1, 0:
        states = [state for _, state in iterate_steps(model, golden, stream)]
        budgets, lengths, scores = (
            golden[f"infinite.{suffix}"][:, stream] for suffix in ("budgets", "lengths", "scores")
        )
        assert [model.compute_budgets(state) for state in [None, *states[:-1]]] == budgets.tolist()
        assert [[cache.keys.shape[2] for cache in state] for state in states] == lengths.tolist()
        assert_close(
            torch.tensor([[cache.score for cache in state] for state in states]), scores, **TOLERANCE
        )
    for layer, cache in enumerate(states[-1]):
        expected = golden[f"infinite.keys.{layer}"], golden[f"infinite.values.{layer}"]
        assert_close((cache.keys[0], cache.values[0]), expected, **TOLERANCE)


def test_vggt_full_size_has_released_keys():
    manifest = load_json(DATA_DIRECTORY / "keys.json")
    released = {
        key.format(i=i): shape for key, shape in manifest["keys"].items() for i in range(manifest["layers"])
    }
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in Vggt(VggtSizes()).state_dict().items()}
    assert shapes == select_feature_weights(released)
    assert sum(map(math.prod, shapes.values())) == 909_112_320 - 1024  # All but the mask token.


def test_vggt_preprocessing_is_within_one_grey_level_of_pillow(golden):
    frame = torch.tensor(np.array(Image.open(DATA_DIRECTORY / "preprocess.png").convert("RGB")))
    (pixels,) = preprocess_vggt(frame[None], 518, 14)
    assert list(pixels.shape) == golden["preprocess.shape"].tolist()
    assert (pixels[:, ::7, ::7] - golden["preprocess.sample"]).abs().max() * 255 < 1.001
    tall = torch.arange(70, dtype=torch.uint8).view(1, 70, 1, 1).expand(1, 70, 28, 3)
    assert_close(preprocess_vggt(tall, 28, 14)[0, 0, :, 0] * 255, torch.arange(21.0, 49), **TOLERANCE)


def build_vggt_config(path, encoder="vggt"):
    return build_config(
        spatial={"encoder": encoder, "weights": str(path), "vggt": SIZES | {"frame_width": 84}}
    )


@torch.no_grad()
@pytest.mark.parametrize("encoder", ["vggt", "infinite_vggt"])
def test_spatial_encoder_from_vggt_file_matches_golden(golden, tmp_path, encoder):
    torch.save(load_file(WEIGHTS), tmp_path / "checkpoints.pth")
    path = WEIGHTS
    expected = golden["vggt.prefix"]
    if encoder == "infinite_vggt":
        path = tmp_path / "checkpoints.pth"
        expected = golden["infinite"][:, :, -1]
    spatial = init_spatial_encoder(resolve_spatial_config(build_vggt_config(path, encoder)))
    states = [None, None]
    for images, output in zip(golden["images"], expected, strict=True):
        features, states = spatial(images.permute(0, 2, 3, 1), states)
        patches = functional.layer_norm(output[:, 5:], [64]).mT.unflatten(2, (3, 6))
        assert_close(features, functional.adaptive_avg_pool2d(patches, 2).flatten(2).mT, **TOLERANCE)


def test_resolve_spatial_config_invalid_vggt_file_raises(tmp_path):
    (tmp_path / "truncated.safetensors").write_bytes(WEIGHTS.read_bytes()[:9000])
    (tmp_path / "empty.pt").touch()
    torch.save({"model": {}}, tmp_path / "cut3r.pth")
    torch.save({"hook": os.getcwd}, tmp_path / "code.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="is not a valid VGGT checkpoint"):
            resolve_spatial_config(build_vggt_config(path))
    with pytest.raises(InputError, match="camera_token is missing"):
        resolve_spatial_config(build_vggt_config(DATA / "cut3r" / "tiny.safetensors"))
    with pytest.raises(InputError, match="does not exist"):
        resolve_spatial_config(build_vggt_config(tmp_path / "absent.pt"))


def test_vggt_out_of_memory_suggests_settings():
    encoded = torch.zeros(1, 3, 6, 32)
    with pytest.raises(ProspectError, match=r"ran out of memory.*restart_every"):
        load_network(Vggt).advance(encoded, [encoded.expand(10**14, -1, -1, -1)], EAGER_EXECUTOR)


def test_infinite_vggt_budget_below_one_frame_raises(golden):
    with pytest.raises(InputError, match=r"budget is 20 tokens.*alone has 23.*total_budget"):
        compute_outputs(load_network(InfiniteVggt, total_budget=61), golden)
