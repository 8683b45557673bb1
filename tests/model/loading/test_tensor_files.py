"""Chunked safetensors files against the library's, and streamed initial weights against whole modules."""

import pytest
import torch
from safetensors.torch import save_file

from model.card import Card
from model.config import ModelConfig
from model.loading import initialization, tensor_files
from model.loading.checkpoint import PARTS, build_checkpoint_layout, save_checkpoint
from model.loading.initialization import iterate_initial_weights
from model.loading.tensor_files import TensorReader, open_tensor_writer
from prospect.embodiment import Embodiment
from tests.model import tiny
from tests.model.released import VISION, write_cut3r, write_llava


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(tensor_files, "CHUNK_ELEMENTS", 4)
    return {
        "b": torch.randn(3, 5).bfloat16().T,
        "c": torch.randn(2, 7),
        "a": torch.randn(3).half(),
        "scalar": torch.tensor(1.5),
        "empty": torch.empty(0, 2),
    }


def test_writer_output_equals_library_output(tensors, tmp_path):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, tmp_path / "expected")
    with open_tensor_writer(
        tmp_path / "actual", {name: tensor.to("meta") for name, tensor in tensors.items()}
    ) as writer:
        for name, tensor in tensors.items():
            writer.write(name, tensor.float())
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()


def test_writer_rejects_wrong_shape_and_missing_tensor(tensors, tmp_path):
    with (
        pytest.raises(ValueError, match="c has shape"),
        open_tensor_writer(tmp_path / "f", tensors) as writer,
    ):
        writer.write("c", tensors["c"].T)
    with pytest.raises(ValueError, match="for b, a,"), open_tensor_writer(tmp_path / "f", tensors) as writer:
        writer.write("c", tensors["c"])


@pytest.mark.parametrize("name", ["b", "c"])
def test_reader_fills_an_element_range(tensors, tmp_path, name):
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / "file", {"format": "pt"}
    )
    actual = torch.empty(10)
    with (tmp_path / "file").open("rb") as file:
        TensorReader(file).read_into(actual, name, 3)
    assert torch.equal(actual, tensors[name].flatten()[3:13].float())


def build_pretrained_config(directory):
    write_llava(directory / "llava", "original")
    write_cut3r(directory / "cut3r.pth")
    config = ModelConfig(
        backbone={"weights": str(directory / "llava"), "vision": VISION},
        spatial=tiny.CUT3R | {"weights": str(directory / "cut3r.pth"), "image_size": 64},
        prediction={"heads": 1, "head_size": 16},
    )
    return initialization.resolve_spatial_config(initialization.resolve_backbone_config(config))


@pytest.mark.parametrize(
    "build_config",
    [
        lambda _: tiny.build_config(precision="bfloat16"),
        lambda _: tiny.build_config(spatial={"encoder": "vggt"}),
        lambda _: tiny.build_config(fusion={"form": "none"}),
        build_pretrained_config,
    ],
    ids=["random", "vggt", "no fusion", "pretrained"],
)
def test_streamed_checkpoint_equals_initial_modules(tmp_path, build_config):
    config = build_config(tmp_path)
    card = Card.from_model(config, Embodiment())
    tokenizer = initialization.init_prompt_builder(config, []).tokenizer
    weights = (item for part in PARTS for item in iterate_initial_weights(config, part))
    save_checkpoint(tmp_path / "actual", card, tokenizer, build_checkpoint_layout(config), weights)
    initializers = {
        "policy": initialization.init_policy,
        "predictors": initialization.init_predictors,
        "spatial": initialization.init_spatial_encoder,
    }
    for part in PARTS:
        state = initializers[part](config).state_dict()
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, tmp_path / part)
        assert (tmp_path / "actual" / f"{part}.safetensors").read_bytes() == (tmp_path / part).read_bytes()
