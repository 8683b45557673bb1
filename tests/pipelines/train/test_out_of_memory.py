"""Allocation failures become errors that name the settings to change."""

import pytest
import torch
from torch import distributed

from pipelines.train.out_of_memory import translate_out_of_memory
from prospect.errors import ProspectError


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        distributed.DistBackendError("NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'"),
    ],
    ids=lambda error: str(error)[:24],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_translate_out_of_memory_gpu_failure_names_settings(error, is_wrapped):
    if is_wrapped:
        cause = error
        error = RuntimeError("backend='inductor' raised")
        error.__cause__ = cause
    with pytest.raises(ProspectError, match="activation_checkpointing"), translate_out_of_memory():
        raise error


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_translate_out_of_memory_host_failure_names_host_memory(allocate):
    with pytest.raises(ProspectError, match="host memory"), translate_out_of_memory():
        allocate(2**60)


def test_translate_out_of_memory_other_error_propagates():
    with pytest.raises(RuntimeError, match="size"), translate_out_of_memory():
        torch.ones(2) + torch.ones(3)
