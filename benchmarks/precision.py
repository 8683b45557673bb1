"""Full precision against 8 and 4 bits: memory, the time of a turn, and how often the chunks agree.

The weights are random, so near ties are common. If `--checkpoint` is a demo's, it is compared as well.
"""

import argparse
import gc
import statistics
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import (
    INSTRUCTION,
    build_agent,
    build_camera,
    build_model_config,
    generate_frames,
    get_device,
    get_hardware_name,
    time_call,
)
from model.agent import Agent
from model.config import ModelConfig
from model.cost import CostModel
from model.int8 import Int8Linear
from model.loading.initialization import init_policy, init_prompt_builder, init_spatial_encoder
from model.loading.weights import build_uninitialized_module
from model.modules.policy import Policy
from model.modules.spatial import SpatialEncoder
from model.quantise import Bits, Nf4Linear, build_quantised_agent
from prospect.actions import Action, Chunk
from prospect.embodiment import Camera

TURN_COUNT = 128
BIT_WIDTHS: tuple[Bits, ...] = 8, 4
EXECUTED = (Action.FORWARD,) * 4


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    result: dict[str, Any] = {"hardware": get_hardware_name(), "size": arguments.size}
    chunks = {}
    for bits in *BIT_WIDTHS, None:
        name = f"{bits}_bit" if bits else "full"
        try:
            chunks[bits], figures = _measure_agent(arguments.size, bits)
        except torch.OutOfMemoryError:
            figures = {"turn_ms": None}
        result |= {f"{name}_{key}": value for key, value in figures.items()}
    for bits in BIT_WIDTHS:
        if bits in chunks and None in chunks:
            matches = (quantised == full for quantised, full in zip(chunks[bits], chunks[None], strict=True))
            result[f"{bits}_bit_agreement"] = statistics.fmean(matches)
        counts = count_bytes(build_model_config("paper"), bits)
        result[f"{bits}_bit_paper_counted_gb"] = sum(counts.values()) / 1e9
    if Path(arguments.checkpoint).with_name("unseen").exists():
        from benchmarks.precision_rollouts import compare_rollouts

        result |= compare_rollouts(Path(arguments.checkpoint), BIT_WIDTHS)
    return result


def _measure_agent(size: str, bits: Bits | None) -> tuple[list[Chunk], dict[str, Any]]:
    """Return an agent's chunks and figures. The peak memory includes loading and warm-up."""
    has_gpu = get_device().type == "cuda"
    if has_gpu:
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    config = build_model_config(size)
    if bits:
        prompt_builder = init_prompt_builder(config, [INSTRUCTION])
        agent = build_quantised_agent(
            init_policy(config), init_spatial_encoder(config), prompt_builder, bits, get_device().type
        )
    else:
        agent = build_agent(config)
    agent.warm_up(build_camera(size))
    stream = agent.start(INSTRUCTION)
    chunks = []
    seconds = []
    for frame in generate_frames(size, TURN_COUNT):
        (decision,), turn_seconds = time_call(agent.step, [stream], frame[None])
        stream.executed = EXECUTED  # Fixed, so that one disagreement does not change later turns.
        chunks.append(decision.chunk)
        seconds.append(turn_seconds)
    figures = {"turn_ms": 1e3 * statistics.median(seconds), "weights_gb": count_weight_bytes(agent) / 1e9}
    if has_gpu:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        # This includes other processes on the GPU.
        context_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved()
        figures["peak_gb"] = (torch.cuda.max_memory_reserved() + context_bytes) / 1e9
    return chunks, figures


def count_weight_bytes(agent: Agent) -> int:
    """Return the size of the weights on the device of `agent`, which excludes the output head."""
    modules = [*agent.policy.modules(), *agent.spatial.modules()]
    modules.remove(agent.policy.language.get_output_embeddings())
    tensors: list[torch.Tensor] = []
    for module in modules:
        tensors += module.parameters(recurse=False)
        if isinstance(module, Nf4Linear):
            tensors += [module.packed, module.scales.absmax, module.scales.code]
        if isinstance(module, Int8Linear):
            tensors += module.buffers()
    return sum(tensor.nbytes for tensor in tensors)


def count_bytes(config: ModelConfig, bits: Bits) -> dict[str, int]:
    """Return the bytes that a model of `config` needs at `bits`, by component.

    They are counted on the meta device, so they exclude activations, CUDA graphs and the CUDA context.
    """
    dtype = getattr(torch, config.precision)
    sizes = config.backbone.language
    with torch.device("meta"):
        policy = build_uninitialized_module(Policy, config).to(dtype)
        spatial = build_uninitialized_module(SpatialEncoder, config).to(dtype)
    agent = build_quantised_agent(policy, spatial, init_prompt_builder(config, [INSTRUCTION]), bits, "meta")
    token_count = CostModel(config, Camera()).count_tokens(config.window, config.keyframes, len(INSTRUCTION))
    return {
        "weights": count_weight_bytes(agent),
        "window": token_count * torch.Size(policy.cache_shape).numel() * dtype.itemsize,
        "largest_matrix_unpacked": sizes.hidden_size * sizes.intermediate_size * dtype.itemsize * (bits == 4),
    }
