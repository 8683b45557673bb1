"""Checks that torch's CUDA build, the NVIDIA driver and the GPUs are compatible."""

import ctypes
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from prospect.errors import InputError

MIN_DRIVER_VERSIONS = {12: 525, 13: 580}
"""The oldest NVIDIA driver that supports each CUDA major version."""
DOCS_REFERENCE = "See docs/cluster.md#cuda-builds-and-drivers."


class NvidiaDriver(NamedTuple):
    """The NVIDIA driver of this machine, as NVML reports it."""

    version: str
    cuda_major_version: int
    """The major version of the newest CUDA that the driver supports."""
    gpu_count: int


def query_driver() -> NvidiaDriver | None:
    """Return the driver, or None if NVML is unavailable.

    Ray also counts GPUs through NVML, which unlike torch includes those that CUDA cannot use.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(80)
    cuda_version = ctypes.c_int()
    gpu_count = ctypes.c_uint()
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlSystemGetCudaDriverVersion(ctypes.byref(cuda_version))
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(gpu_count))
    nvml.nvmlShutdown()
    return NvidiaDriver(version.value.decode(), cuda_version.value // 1000, gpu_count.value)


def list_gpu_ids(gpu_count: int | None = None) -> list[str]:
    """Return the CUDA_VISIBLE_DEVICES values that Ray assigns on a node with `gpu_count` GPUs.

    `gpu_count` defaults to the driver's count.
    """
    if gpu_count is None:
        driver = query_driver()
        gpu_count = driver.gpu_count if driver else 0
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [str(index) for index in range(gpu_count)]
    return [gpu_id for gpu_id in visible_devices.split(",") if gpu_id not in ("", "-1")][:gpu_count]


def check_cuda() -> str:
    """Describe the GPUs, or raise `InputError` if torch cannot use them. No GPU memory is allocated."""
    import torch

    from pipelines.orchestration.hardware import list_gpus

    driver = query_driver()
    gpus = list_gpus()
    if not gpus:
        raise InputError(explain_unavailable_cuda(torch.__version__, torch.version.cuda, driver))
    for gpu in gpus:
        if not supports_capability(torch.cuda.get_arch_list(), gpu.major, gpu.minor):
            raise InputError(
                f"torch {torch.__version__} has no kernels for the {gpu.name} (compute capability "
                f"{gpu.major}.{gpu.minor}). Install a build that has. {DOCS_REFERENCE}"
            )
    names = ", ".join(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)
    return f"{names}. CUDA {torch.version.cuda}" + (f", driver {driver.version}." if driver else ".")


def explain_unavailable_cuda(torch_version: str, torch_cuda: str | None, driver: NvidiaDriver | None) -> str:
    """Explain why torch, built for CUDA version `torch_cuda`, finds no GPU, and what to install."""
    if driver is None:
        return (
            "No NVIDIA driver is loaded. Install one, give the container access to the GPUs, "
            "or set resources.gpus=0."
        )
    build_advice = f"a torch build for CUDA {driver.cuda_major_version}"
    if torch_cuda is None:
        return (
            f"torch {torch_version} is built without CUDA, so it cannot use the GPUs. "
            f"Install {build_advice}, or set resources.gpus=0. {DOCS_REFERENCE}"
        )
    cuda_major_version = int(torch_cuda.partition(".")[0])
    if cuda_major_version > driver.cuda_major_version:
        min_version = MIN_DRIVER_VERSIONS.get(cuda_major_version)
        driver_advice = f"driver {min_version} or later" if min_version else "a newer driver"
        return (
            f"torch {torch_version} is built for CUDA {torch_cuda}, but driver {driver.version} supports "
            f"only CUDA {driver.cuda_major_version}. Install {build_advice}, or {driver_advice}. "
            + DOCS_REFERENCE
        )
    return (
        f"Driver {driver.version} supports the CUDA {torch_cuda} of torch {torch_version}, but torch finds "
        "no GPU. Check CUDA_VISIBLE_DEVICES, and the warning of `torch.cuda.is_available()`."
    )


def supports_capability(architectures: Sequence[str], major: int, minor: int) -> bool:
    """Return whether a build for `architectures` runs on the compute capability `major`.`minor`.

    Machine code (`sm_80`) runs on later GPUs of the same major version, and PTX (`compute_80`) on all
    later GPUs.
    """
    for kind, build_major, build_minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        is_old_enough = (int(build_major), int(build_minor)) <= (major, minor)
        if is_old_enough and (kind == "compute" or int(build_major) == major):
            return True
    return False
