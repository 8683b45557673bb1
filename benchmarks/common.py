"""Timing, and the models and frames that the benchmarks share."""

import functools
import os
import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from model.agent import Agent
from model.config import ModelConfig
from model.loading.initialization import init_policy, init_prompt_builder, init_spatial_encoder
from prospect.embodiment import Camera

T = TypeVar("T")

INSTRUCTION = "Walk past the table and the sofa, turn left into the hall, and wait by the second door. " * 2
"""An instruction of about the mean length in R2R."""

_TINY_TRANSFORMER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TINY_VGGT = dict.fromkeys(["dino_depth", "dino_num_heads", "depth", "num_heads"], 2) | {
    "img_size": 64,
    "patch_size": 16,
    "embed_dim": 32,
    "total_budget": 1632,  # 48 frames, as at the paper's size.
}
_TINY_OVERRIDES = {
    "backbone": {
        "vision": _TINY_TRANSFORMER | {"image_size": 48, "patch_size": 8},
        "language": _TINY_TRANSFORMER | {"num_key_value_heads": 1, "vocab_size": 1024},
    },
    "spatial": dict.fromkeys(["enc_embed_dim", "dec_embed_dim", "state_size", "local_mem_size"], 32)
    | dict.fromkeys(["enc_depth", "dec_depth", "enc_num_heads", "dec_num_heads", "state_dec_num_heads"], 2)
    | {"image_size": 64, "vggt": _TINY_VGGT},
    "prediction": {"heads": 1, "head_size": 32},
    "grid": 3,
    "precision": "float32",
}


@functools.cache
def get_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_hardware_name() -> str:
    """Return a description of `get_device()` for a benchmark's result."""
    return torch.cuda.get_device_name() if get_device().type == "cuda" else f"{os.cpu_count()} CPU cores"


def build_model_config(size: str) -> ModelConfig:
    """Return the configuration of a randomly initialised model. `size` is `tiny` or `paper`."""
    paper = ModelConfig.model_validate({"backbone": {"weights": "random"}, "spatial": {"weights": "random"}})
    return paper.copy_with_overrides(_TINY_OVERRIDES) if size == "tiny" else paper


def build_agent(config: ModelConfig) -> Agent:
    """Return an agent of `config` with newly initialised weights, on `get_device()`."""
    prompt_builder = init_prompt_builder(config, [INSTRUCTION])
    return Agent(
        init_policy(config).to(get_device()), init_spatial_encoder(config).to(get_device()), prompt_builder
    )


def build_camera(size: str) -> Camera:
    """Return the camera for the model size `size`."""
    return Camera(width=64, height=48) if size == "tiny" else Camera()


def generate_frames(size: str, count: int, seed: int = 0) -> np.ndarray:
    """Return uint8 [count, height, width, 3]: noisy colour blocks, which cost JPEG as much as real frames."""
    block_size = build_camera(size).width // 8
    rng = np.random.default_rng(seed)
    blocks = rng.integers(240, size=(count, 6, 8, 3), dtype=np.uint8)
    blocks = blocks.repeat(block_size, 1).repeat(block_size, 2)
    return blocks + rng.integers(16, size=blocks.shape[1:], dtype=np.uint8)


def time_call(function: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """Return the result of `function(*arguments)`, and the seconds until the device finished."""
    start_time = time.perf_counter()
    result = function(*arguments)
    if get_device().type == "cuda":
        torch.cuda.synchronize()
    return result, time.perf_counter() - start_time


def compute_agreement(results: list[T], baseline_results: list[T], config: ModelConfig) -> float:
    """Return the fraction of equal results. Exit unless it is 1 in float32; bfloat16 flips near ties."""
    fraction = sum(a == b for a, b in zip(results, baseline_results, strict=True)) / len(results)
    if config.precision == "float32" and fraction < 1:
        raise SystemExit(f"The product and the baseline agree in only {fraction:.1%} of their results.")
    return fraction
