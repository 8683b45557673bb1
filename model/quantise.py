"""The agent for a small GPU, with its matrices in 8 or 4 bits.

Embeddings, norms and attention keep the checkpoint's precision. The same code runs on a CPU and on CUDA.
"""

import logging
from pathlib import Path
from typing import Literal
from unittest import mock

from torch import Tensor, nn

from model.agent import Agent
from model.int8 import Int8Linear
from model.loading.checkpoint import Checkpoint
from model.modules.policy import Policy
from model.modules.spatial import SpatialEncoder
from model.tokens.prompt_builder import PromptBuilder

# On some CPUs this import would download and run a kernel from the hub, which nothing here calls.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True):
    import bitsandbytes
    from bitsandbytes import functional as nf4_functional

Bits = Literal[4, 8]


class Nf4Linear(nn.Module):
    """A linear layer with 4-bit NF4 weights and one scale per 64 weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = linear.bias
        self.packed, self.scales = nf4_functional.quantize_4bit(
            linear.weight.data, blocksize=64, quant_type="nf4"
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return bitsandbytes.matmul_4bit(inputs, self.packed, self.scales, bias=self.bias)


def quantise_module(module: nn.Module, bits: Bits, device: str) -> None:
    """Quantise all linear layers of `module` in place. One at a time is on `device` at full precision."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            layer_class = {8: Int8Linear, 4: Nf4Linear}[bits]
            setattr(module, name, layer_class(child.to(device)))
            del child.weight
        else:
            quantise_module(child, bits, device)


def build_quantised_agent(
    policy: Policy, spatial: SpatialEncoder, prompt_builder: PromptBuilder, bits: Bits, device: str
) -> Agent:
    """Quantise the CPU modules `policy` and `spatial` in place, and return their agent on `device`.

    The language model gets `bits` bits. The encoders always get 8.
    """
    quantise_module(policy.language.base_model, bits, device)
    for encoder in policy.vision, spatial:
        quantise_module(encoder, 8, device)
    return Agent(policy.move_for_inference(device), spatial.to(device), prompt_builder)


def load_quantised(checkpoint_directory: Path, bits: Bits, device: str = "cpu") -> Agent:
    """Verify the checkpoint in `checkpoint_directory` and return its agent, quantised to `bits` bits."""
    checkpoint = Checkpoint.open(checkpoint_directory)
    return build_quantised_agent(
        checkpoint.load_policy(),
        checkpoint.load_spatial_encoder(),
        checkpoint.load_prompt_builder(),
        bits,
        device,
    )
