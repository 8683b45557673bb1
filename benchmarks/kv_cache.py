"""Bytes of keys and values that a window's last turn copies, against transformers' own cache.

It counts the outputs of the copying kernels that read a value projection's output, or a copy of it. Keys take
the same path, so the count is doubled.
"""

import argparse
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.baseline_agent import BaselineAgent
from benchmarks.common import INSTRUCTION, build_agent, build_model_config, generate_frames, get_hardware_name
from model.agent import Agent
from model.cuda_graphs import EAGER_EXECUTOR
from prospect.actions import Action

COPY_KERNELS = {"cat", "stack", "clone", "copy_", "_to_copy", "constant_pad_nd", "index_put_", "repeat"}
EXECUTED = (Action.FORWARD,) * 4


class CopyCounter(TorchDispatchMode):
    """Counts the bytes of new keys and values, and the bytes of them that kernels copy."""

    def __init__(self) -> None:
        super().__init__()
        self.copied_bytes = 0
        self.new_bytes = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def track_values(self, _module: object, _inputs: object, values: Tensor) -> None:
        """A forward hook that records `values`, the output of a value projection."""
        self._storages.add(values.untyped_storage())
        self.new_bytes += 2 * values.nbytes

    def __torch_dispatch__(self, kernel: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        output = kernel(*arguments, **(options or {}))
        name = kernel.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if name in COPY_KERNELS and any(tensor.untyped_storage() in self._storages for tensor in inputs):
            self._storages.add(output.untyped_storage())
            copied = inputs[-1] if name == "index_put_" else output
            self.copied_bytes += 2 * copied.nbytes
        return output


def count_last_turn(agent: Agent, step: Callable[[np.ndarray], object], images: Sequence[Any]) -> CopyCounter:
    """Call `step` on each of `images`, and count the copies of the last call."""
    counter = CopyCounter()
    projections = (layer.self_attn.v_proj for layer in agent.policy.decoder.layers)
    hooks = [projection.register_forward_hook(counter.track_values) for projection in projections]
    with counter, torch.compiler.set_stance("force_eager"):
        for image in images:
            counter.copied_bytes = 0
            counter.new_bytes = 0
            step(image)
    for hook in hooks:
        hook.remove()
    return counter


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    # Use the paper's token counts at either size.
    config = build_model_config(arguments.size).copy_with_overrides({"grid": 14})
    source_agent = build_agent(config)
    images = list(generate_frames(arguments.size, config.window))
    agent = Agent(source_agent.policy, source_agent.spatial, source_agent.prompt_builder, EAGER_EXECUTOR)
    stream = agent.start(INSTRUCTION)
    baseline = BaselineAgent.start(agent, INSTRUCTION)

    def step_agent(image: np.ndarray) -> None:
        stream.executed = EXECUTED
        agent.step([stream], image[None])

    counter = count_last_turn(agent, step_agent, images)
    baseline_counter = count_last_turn(agent, lambda image: baseline.step(image, EXECUTED), images)
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "new_token_bytes": counter.new_bytes,
        "copied_bytes": counter.copied_bytes,
        "baseline_copied_bytes": baseline_counter.copied_bytes,
    }
