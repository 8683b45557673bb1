"""Executors for the fixed-shape parts of inference: eager on a CPU, and CUDA graphs on a GPU."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

MAX_COMPILATIONS = 64
"""Recompile limit of one `forward`.

Layers of several widths share one, so torch's default of 8 is too low.
"""


def compile_layers(module: nn.Module, **options: Any) -> None:
    """Compile each repeated layer in place. Identical layers share code, and parameter names are kept.

    A size that varies becomes symbolic at its second value, so new lengths do not keep recompiling.
    """
    _raise_recompile_limit()
    for layers in module.modules():
        if isinstance(layers, nn.ModuleList):
            for layer in layers:
                layer.compile(**options)


def _raise_recompile_limit() -> None:
    """Raise the limit to `MAX_COMPILATIONS` in this thread, since torch stores it per thread."""
    limits = torch._dynamo.config
    limits.recompile_limit = max(limits.recompile_limit, MAX_COMPILATIONS)


class EagerExecutor:
    """Calls a function directly. This is also the interface of `CudaGraphExecutor`.

    The function takes and returns tensors whose first axis is the batch, with independent rows.
    It must not read a tensor's values on the host, or change its inputs.
    """

    max_tokens = 8192
    """Maximum token count of one language model pass, unless a single turn has more."""
    records_graphs = False

    def prepare_modules(self, *modules: nn.Module) -> None:
        """Prepare `modules` for execution. Call this once, before they run."""

    def discard_graphs(self, function: Callable[..., Any]) -> None:
        """Forget the graphs of `function`. Call this before replacing a non-input tensor that it uses."""

    def __call__(self, function: Callable[..., Result], *inputs: Tensor) -> Result:
        return function(*inputs)


class CudaGraphExecutor(EagerExecutor):
    """Compiles the layers, records a function once for each shape of its inputs, and replays it.

    A graph holds the addresses of the weights, so those must not be replaced after the first call.
    """

    max_batch_size = 8
    """Eight turns saturate a GPU. A batch is split into parts of 8, 4, 2 and 1 rows, so none is padding."""
    max_tokens = 2048
    records_graphs = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool_and_stream: tuple[Any, torch.cuda.Stream] | None = None
        self._graphs: dict[Any, tuple[list[Tensor], Callable[[], None], Any]] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def prepare_modules(self, *modules: nn.Module) -> None:
        for module in modules:
            compile_layers(module)

    def discard_graphs(self, function: Callable[..., Any]) -> None:
        self._graphs = {key: graph for key, graph in self._graphs.items() if key[0] != function}

    def __call__(self, function: Callable[..., Result], *inputs: Tensor) -> Result:
        full_batch_count, remainder = divmod(len(inputs[0]), self.max_batch_size)
        sizes = [self.max_batch_size] * full_batch_count
        sizes += [1 << bit for bit in range(remainder.bit_length()) if remainder >> bit & 1]
        batches = zip(*(tensor.split(sizes) for tensor in inputs), strict=True)
        columns = zip(*(self._replay_graph(function, batch) for batch in batches), strict=True)
        outputs: Any = tuple(torch.cat(column) if len(column) > 1 else column[0] for column in columns)
        return outputs if len(outputs) > 1 else outputs[0]

    def _replay_graph(self, function: Callable[..., Result], inputs: tuple[Tensor, ...]) -> list[Tensor]:
        key = function, *((tensor.shape, tensor.dtype) for tensor in inputs)
        if key not in self._graphs:
            _raise_recompile_limit()
            static_inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            self._graphs[key] = static_inputs, *self._record_graph(lambda: function(*static_inputs))
        static_inputs, replay, outputs = self._graphs[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        replay()
        # The graphs share their working memory, so the next replay of any of them may overwrite these.
        return [output.clone() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    def _record_graph(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Return a callable that replays `function`, and the tensors it writes. Only this needs a GPU."""
        with torch.cuda.device(self._device):
            self._pool_and_stream = self._pool_and_stream or (
                torch.cuda.graph_pool_handle(),
                torch.cuda.Stream(),
            )
            pool, stream = self._pool_and_stream
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # Compiling and tuning cannot be recorded, so they come first.
                    function()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                outputs = function()
            torch.cuda.current_stream().wait_stream(stream)
        return graph.replay, outputs


EAGER_EXECUTOR = EagerExecutor()


def create_default_executor(device: torch.device) -> EagerExecutor:
    """Return a CUDA graph executor on a GPU, unless `TORCH_COMPILE_DISABLE=1`, and else the eager one."""
    if device.type == "cuda" and os.getenv("TORCH_COMPILE_DISABLE") != "1":
        return CudaGraphExecutor(device)
    return EAGER_EXECUTOR
