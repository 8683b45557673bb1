"""`CudaGraphExecutor` on a CPU. Only graph recording and the FlexAttention kernel are replaced."""

from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from model.cuda_graphs import CudaGraphExecutor, compile_layers
from tests.model.tiny import generate_chunks, generate_frames

CPU = torch.device("cpu")


class KernelRecorder(TorchDispatchMode):
    """Records kernels and replays them on the same memory without running Python, like a CUDA graph."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, kernel, _types, arguments=(), options=None):
        synchronizes = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags)
        has_mask = any(
            getattr(argument, "dtype", None) == torch.bool for argument in tree_leaves(arguments[1:])
        )
        assert not synchronizes or (kernel is torch.ops.aten.index.Tensor and not has_mask), (
            f"{kernel} synchronizes with the host"
        )
        assert kernel is not torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        outputs = kernel(*arguments, **(options or {}))
        if not kernel.is_view:
            self.kernels.append((kernel, arguments, options or {}, outputs))
        return outputs

    def replay_kernels(self):
        for kernel, arguments, options, outputs in self.kernels:
            for recorded, replayed in zip(
                tree_leaves(outputs), tree_leaves(kernel(*arguments, **options)), strict=True
            ):
                if recorded is not replayed:
                    recorded.copy_(replayed)


def attend_by_blocks(query, keys, values, block_mask, enable_gqa):
    """FlexAttention as its GPU kernel computes it. The eager CPU version ignores the mask's block lists."""
    counts = block_mask.kv_num_blocks
    block_indices = block_mask.kv_indices
    block_size = block_mask.BLOCK_SIZE[0]
    is_listed = torch.arange(block_indices.shape[3], device=CPU) < counts[..., None]
    is_visited = torch.zeros_like(is_listed).scatter(3, block_indices.long(), is_listed)
    query_indices, key_indices = (torch.arange(length, device=CPU) for length in block_mask.seq_lengths)
    mask = is_visited[:, :, query_indices[:, None] // block_size, key_indices // block_size]
    mask = mask & block_mask.mask_mod(None, None, query_indices[:, None], key_indices)
    group_size = query.shape[1] // keys.shape[1] if enable_gqa else 1
    scores = query @ keys.repeat_interleave(group_size, 1).mT / query.shape[3] ** 0.5
    return scores.masked_fill(~mask, -torch.inf).softmax(3) @ values.repeat_interleave(group_size, 1)


class CpuGraphExecutor(CudaGraphExecutor):
    def __init__(self):
        super().__init__(CPU)

    def prepare_modules(self, *modules):
        """Compiled layers would hide their kernels from the recorder."""

    def _record_graph(self, function):
        with mock.patch("model.kv_cache.flex_attention", attend_by_blocks):
            function()
            # With the meta device as the default, creating a tensor without an explicit device fails.
            with torch.device("meta"), KernelRecorder() as recorder:
                outputs = function()
        return recorder.replay_kernels, outputs


class CompilingExecutor(CudaGraphExecutor):
    """Compiles the layers with `backend`, and calls a function again in place of replaying its graph."""

    def __init__(self, backend):
        super().__init__(CPU)
        self._backend = backend

    def prepare_modules(self, *modules):
        for module in modules:
            compile_layers(module, backend=self._backend, fullgraph=True)

    def _record_graph(self, function):
        outputs = function()
        return lambda: tree_map(torch.Tensor.copy_, outputs, function()), outputs


def run_stream_batch(agent, word_counts, step_count):
    """Return the logits of one stream per instruction length. Each step runs a different subset."""
    rng = np.random.default_rng(0)
    logits = []
    streams = [agent.start("left " * count) for count in word_counts]
    for step in range(step_count):
        active_streams = [
            streams[index] for index in rng.permutation(len(streams))[: len(streams) - step % 5]
        ]
        logits += [
            decision.logits
            for decision in agent.step(active_streams, generate_frames(len(active_streams), step))
        ]
        for stream, chunk in zip(active_streams, generate_chunks(len(active_streams), step), strict=True):
            stream.executed = chunk
    return np.stack(logits)
