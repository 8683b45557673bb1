"""Checks whether a recipe's stages fit this machine. Those that do not may still fit a cluster."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich import filesize

from infra.cluster.host import find_existing_ancestor, get_host_memory_bytes
from infra.cluster.resources import Resources, WorkerPoolSpec
from infra.storage.paths import get_s3_path
from prospect.errors import InputError


class Machine(NamedTuple):
    """The CPUs and memory of one machine."""

    cpus: int
    gpu_bytes: list[int]
    """The memory of each GPU."""
    host_bytes: float = math.inf

    def build_pool(self, resources: Resources) -> WorkerPoolSpec:
        """Return the pool for `resources` on this machine, or raise `InputError` if it does not fit."""
        return resources.build_pool([{"CPU": self.cpus, "GPU": len(self.gpu_bytes)}])


class DiskUsage(NamedTuple):
    """The bytes that a stage writes under `directory`, which need not exist yet."""

    directory: Path
    persistent_bytes: int
    temporary_bytes: int = 0
    """Bytes that are deleted when the stage finishes."""


def list_gpus() -> list[Any]:
    """Return the device properties of each GPU that torch can use."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return list(map(torch.cuda.get_device_properties, range(count)))


def detect_machine() -> Machine:
    """Return the CPUs and memory that this process may use."""
    gpu_bytes = [gpu.total_memory for gpu in list_gpus()]
    return Machine(len(os.sched_getaffinity(0)), gpu_bytes, get_host_memory_bytes())


def check_fit(
    requirements: Mapping[str, tuple[Resources, int, int]],
    machine: Machine,
    disk_usage: Mapping[str, Sequence[DiskUsage]] | None = None,
) -> dict[str, Any]:
    """Return the fields of `machine` and, under `shortfalls`, why each stage that does not fit it fails.

    `requirements` has each stage's resources, its bytes on each GPU, and its host bytes over all workers.
    `disk_usage` is in stage order, since the persistent bytes of the stages accumulate.
    """
    reasons = {
        name: list(_find_memory_shortfalls(machine, *requirement))
        for name, requirement in requirements.items()
    }
    for name, reason in _find_disk_shortfalls(disk_usage or {}):
        reasons[name].append(reason)
    return {
        **machine._asdict(),
        "shortfalls": {name: " ".join(texts) for name, texts in reasons.items() if texts},
    }


def _find_memory_shortfalls(
    machine: Machine, resources: Resources, gpu_bytes: int, host_bytes: int = 0
) -> Iterator[str]:
    try:
        pool = machine.build_pool(resources)
    except InputError as error:
        yield str(error)
        return
    if not pool.gpus:
        host_bytes += pool.workers * gpu_bytes
    elif gpu_bytes > min(machine.gpu_bytes):
        capacity = min(machine.gpu_bytes)
        yield (
            f"About {filesize.decimal(gpu_bytes)} do not fit a GPU of {filesize.decimal(capacity)}. "
            "Raise resources.workers, lower `row_tokens`, "
            "or set `zero: 3`, `activation_checkpointing` or `lora`."
        )
    if host_bytes > machine.host_bytes:
        yield (
            f"About {filesize.decimal(host_bytes)} do not fit {filesize.decimal(int(machine.host_bytes))} of "
            "host memory. Set `lora`, unset `offload_optimizer`, or spread the workers over more nodes."
        )


def _find_disk_shortfalls(disk_usage: Mapping[str, Sequence[DiskUsage]]) -> Iterator[tuple[str, str]]:
    """Directories on one file system share its free space. S3 has no limit."""
    persistent_bytes = Counter[int]()
    for name, usages in disk_usage.items():
        temporary_bytes = Counter[int]()
        directories: dict[int, Path] = {}
        for usage in usages:
            if get_s3_path(usage.directory):
                continue
            existing = find_existing_ancestor(usage.directory)
            device = existing.stat().st_dev
            persistent_bytes[device] += usage.persistent_bytes
            temporary_bytes[device] += usage.temporary_bytes
            directories[device] = existing
        for device, directory in directories.items():
            required_bytes = persistent_bytes[device] + temporary_bytes[device]
            free_bytes = shutil.disk_usage(directory).free
            if required_bytes > free_bytes:
                reason = (
                    f"A new run writes about {filesize.decimal(required_bytes)} up to this stage, but "
                    f"{directory} has {filesize.decimal(free_bytes)} free. "
                    "Move --out, `cache` or PROSPECT_SCRATCH."
                )
                yield name, reason
