"""The workers' memory, utilisation and remaining time."""

import math
import time

import psutil
import torch
from torch import distributed

from pipelines.core.curves import drop_non_finite


class Telemetry:
    """Measures the ranks of an attempt that ends at `last_step`. Create it after the first step."""

    def __init__(self, device: torch.device, step: int, last_step: int) -> None:
        self._device = device
        self._first_step = step
        self._last_step = last_step
        self._start_time = time.monotonic()
        self._previous_time = self._start_time
        self._previous_cpu_seconds = time.process_time()

    def measure_ranks(self, step: int) -> dict[str, float]:
        """Return the largest memory and the mean utilisation over the ranks, all of which must call this.

        A value that is unavailable, such as a rate at the first step, is omitted.
        """
        has_gpu = self._device.type == "cuda"
        now = time.monotonic()
        cpu_seconds = time.process_time()
        memory = {"host_memory_bytes": psutil.Process().memory_info().rss}
        utilisation = {}
        estimates = {}
        if has_gpu:
            memory["gpu_peak_bytes"] = torch.cuda.max_memory_allocated(self._device)
            utilisation["gpu_utilisation"] = _read_gpu_utilisation(self._device)
        if step > self._first_step:
            interval_seconds = now - self._previous_time
            utilisation["cpu_utilisation"] = (cpu_seconds - self._previous_cpu_seconds) / interval_seconds
            seconds_per_step = (now - self._start_time) / (step - self._first_step)
            estimates["seconds_remaining"] = seconds_per_step * (self._last_step - step)
        self._previous_time = now
        self._previous_cpu_seconds = cpu_seconds

        values = torch.tensor([*memory.values(), *utilisation.values()], dtype=torch.float64)
        values = values.to(self._device)
        rank_values = [torch.empty_like(values) for _ in range(distributed.get_world_size())]
        distributed.all_gather(rank_values, values)
        memory_values, utilisation_values = torch.stack(rank_values).tensor_split([len(memory)], dim=1)
        reduced_values = [*memory_values.amax(0).tolist(), *utilisation_values.nanmean(0).tolist()]
        return drop_non_finite(dict(zip([*memory, *utilisation], reduced_values, strict=True)) | estimates)


def _read_gpu_utilisation(device: torch.device) -> float:
    """Return the fraction of NVML's last sample period in which a kernel ran, or NaN if it has none."""
    from ray._private.thirdparty import pynvml  # `torch.cuda.utilization` would need another dependency.

    uuid = torch.cuda.get_device_properties(device).uuid
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    except pynvml.NVMLError:  # For example on a MIG instance.
        return math.nan
