"""How far CUT3R in bfloat16 drifts from float32 over a long episode, with the same weights and frames."""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import build_model_config, generate_frames, get_device, get_hardware_name
from model.loading.initialization import init_spatial_encoder
from model.modules.spatial import SpatialEncoder, SpatialEncoderState

REPORTED_TURNS = 1, 8, 32, 128


@torch.no_grad()
def measure_drift(encoder: SpatialEncoder, images: Tensor) -> list[dict[str, float]]:
    """Return, per frame, the relative errors of `encoder`'s features and state against a float32 copy.

    `images` is uint8 [frames, height, width, 3].
    """
    encoders = (encoder, copy.deepcopy(encoder).float())
    errors = []
    states: list[SpatialEncoderState | None] = [None, None]
    for image in images:
        outputs = []
        for index, network in enumerate(encoders):
            features, (encoder_state,) = network(image[None], [states[index]])
            states[index] = encoder_state
            outputs.append(
                {
                    "features": features,
                    "state": encoder_state.state.tokens,
                    "pose_memory": encoder_state.state.memory,
                }
            )
        actual, expected = outputs
        errors.append(
            {name: float((actual[name] - value).norm() / value.norm()) for name, value in expected.items()}
        )
    return errors


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size).copy_with_overrides({"precision": "bfloat16"})
    images = torch.from_numpy(generate_frames(arguments.size, max(REPORTED_TURNS))).to(get_device())
    errors = measure_drift(init_spatial_encoder(config).to(get_device()), images)
    figures = {
        f"{name}_error_turn_{turn}": errors[turn - 1][name] for name in errors[0] for turn in REPORTED_TURNS
    }
    return {"hardware": get_hardware_name(), "size": arguments.size, **figures}
