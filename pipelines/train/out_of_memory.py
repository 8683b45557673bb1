"""Recognises allocation failures. A restart would repeat the same micro-batch, so they are not retried."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from prospect.errors import ProspectError

GPU_PATTERN = re.compile(r".*(out of memory|_STATUS_ALLOC_FAILED|ALLOCATION_FAILED).*", re.IGNORECASE)
"""Only torch's allocator has an exception type. CUDA, NCCL, Triton, cuBLAS and cuDNN raise RuntimeError."""
HOST_PATTERN = re.compile(r"DefaultCPUAllocator: can't allocate memory.*")
GPU_ADVICE = (
    "Set `activation_checkpointing`, `zero: 3` or `offload_optimizer`, or lower `rows` or `row_tokens`."
)
HOST_ADVICE = "The node is out of host memory. Use fewer workers on each node, or a smaller model."


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Raise an allocation failure as a `ProspectError`, even if another exception wraps it."""
    try:
        yield
    except ProspectError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause:
            gpu_match = GPU_PATTERN.search(str(cause))
            if gpu_match:
                raise ProspectError(f"{gpu_match[0].strip().rstrip('.')}. {GPU_ADVICE}") from None
            host_match = HOST_PATTERN.search(str(cause))
            if host_match:
                raise ProspectError(f"{host_match[0]}. {HOST_ADVICE}") from None
            if isinstance(cause, MemoryError):
                raise ProspectError(HOST_ADVICE) from None
            cause = cause.__cause__ or cause.__context__
        raise
