"""Time and memory of a frame against the episode's length, for each spatial encoder (Table III).

All three run eagerly on one stream. `speedup` is CUT3R's over VGGT, at the longest length that both reach.
"""

import argparse
import statistics
from typing import Any

import torch

from benchmarks.common import build_model_config, generate_frames, get_device, get_hardware_name, time_call
from model.loading.initialization import init_spatial_encoder
from model.modules.spatial import SpatialEncoder, SpatialEncoderState
from prospect.errors import ProspectError

EPISODE_LENGTHS = 4, 16, 32, 64, 128
"""Episode lengths in turns. R2R's mean is about 16, and the step limit allows 125."""
REPEAT_COUNT = 3


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    images = torch.from_numpy(generate_frames(arguments.size, EPISODE_LENGTHS[-1])).to(get_device())
    result: dict[str, Any] = {"hardware": get_hardware_name(), "size": arguments.size}
    for name in "cut3r", "infinite_vggt", "vggt":
        config = build_model_config(arguments.size).copy_with_overrides({"spatial": {"encoder": name}})
        encoder = init_spatial_encoder(config).to(get_device())
        state = None
        advance_encoder(encoder, images[:1], None)
        try:
            for length, frame in enumerate(images.split(1), 1):
                if length in EPISODE_LENGTHS:
                    figures = measure_frame(encoder, frame, state)
                    result |= {f"{name}_{length}_{key}": value for key, value in figures.items()}
                    longest_length = length
                state = advance_encoder(encoder, frame, state)
        except ProspectError:
            result[f"{name}_out_of_memory_at"] = length
    return result | {"speedup": result[f"vggt_{longest_length}_ms"] / result[f"cut3r_{longest_length}_ms"]}


@torch.no_grad()
def advance_encoder(
    encoder: SpatialEncoder, frame: torch.Tensor, state: SpatialEncoderState | None
) -> SpatialEncoderState | None:
    """Return the state of `encoder` after `frame`, which is uint8 [1, height, width, 3]."""
    _, (next_state,) = encoder(frame, [state])
    return next_state


def measure_frame(
    encoder: SpatialEncoder, frame: torch.Tensor, state: SpatialEncoderState | None
) -> dict[str, float]:
    """Return the time to encode `frame`, the resulting state's size, and a GPU's peak memory.

    The peak includes the weights and activations.
    """
    has_gpu = get_device().type == "cuda"
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(
        time_call(advance_encoder, encoder, frame, state)[1] for _ in range(REPEAT_COUNT)
    )
    peak = {"peak_mb": torch.cuda.max_memory_allocated() / 1e6} if has_gpu else {}
    return {
        "ms": 1e3 * seconds,
        "state_mb": count_state_bytes(advance_encoder(encoder, frame, state)) / 1e6,
    } | peak


def count_state_bytes(state: object) -> int:
    """Return the total size of the tensors in the nested `state`."""
    if isinstance(state, torch.Tensor):
        return state.nbytes
    return sum(map(count_state_bytes, state)) if isinstance(state, tuple | list) else 0
