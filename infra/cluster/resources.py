"""The CPUs and GPUs that a stage requests. Importing this module does not import Ray."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from prospect.errors import InputError
from prospect.settings import Settings


class LaunchableNode(dict[str, float]):
    """The resources of a node that is not running, but that the cluster's autoscaler can add."""


class WorkerPoolSpec(NamedTuple):
    """A number of workers, and the CPUs and GPUs of each."""

    workers: int
    cpus: float
    gpus: float


class Resources(Settings):
    """The number of workers of a stage, and the CPUs and GPUs that each one reserves."""

    workers: PositiveInt | None = None
    """Number of workers. By default, as many as fit on the running nodes or, if none fits there, on one
    node that the cluster's autoscaler can add."""
    cpus: PositiveFloat = 1
    """Number of CPUs reserved for each worker."""
    gpus: NonNegativeFloat | None = None
    """Number of GPUs reserved for each worker. By default, 1 if the cluster has or can add a GPU, else 0."""

    def build_pool(self, nodes: Sequence[Mapping[str, float]]) -> WorkerPoolSpec:
        """Resolve the defaults for a cluster whose running and launchable nodes have the resources `nodes`.

        Raises `InputError` if the workers do not fit. A worker cannot span two nodes.
        """
        if not has_worker_nodes(nodes):
            return self._build_unverified_pool()
        gpus = self.gpus
        if gpus is None:
            gpus = min(max(node.get("GPU", 0) for node in nodes), 1)
        capacities = [_count_fitting_workers(node, self.cpus, gpus) for node in nodes]
        min_worker_count = self.workers or 1
        if min_worker_count > sum(capacities):
            raise InputError(
                f"{min_worker_count} workers with {self.cpus:g} CPUs and {gpus:g} GPUs each do not fit the "
                f"cluster's nodes: {_format_nodes(nodes)}. Lower resources.workers, .cpus or .gpus."
            )
        live_nodes = [node for node in nodes if not isinstance(node, LaunchableNode)]
        live_capacity = sum(_count_fitting_workers(node, self.cpus, gpus) for node in live_nodes)
        return WorkerPoolSpec(self.workers or live_capacity or max(capacities), self.cpus, gpus)

    def _build_unverified_pool(self) -> WorkerPoolSpec:
        """Return the pool to wait for if the autoscaler, like KubeRay's, hides its node types."""
        if self.gpus is None:
            raise InputError(
                "The cluster has no worker nodes yet, so their GPUs are unknown. "
                "Set resources.gpus, and the run waits for its autoscaler."
            )
        return WorkerPoolSpec(self.workers or 1, self.cpus, self.gpus)


def has_worker_nodes(nodes: Sequence[Mapping[str, float]]) -> bool:
    """Return whether any of `nodes` has a CPU for workers."""
    return any(node.get("CPU") for node in nodes)


def _count_fitting_workers(node: Mapping[str, float], worker_cpus: float, worker_gpus: float) -> int:
    cpu_limit = node.get("CPU", 0) / worker_cpus
    gpu_limit = node.get("GPU", 0) / worker_gpus if worker_gpus else math.inf
    return int(min(cpu_limit, gpu_limit) + 1e-9)  # The tolerance absorbs the rounding of fractions.


def _format_nodes(nodes: Sequence[Mapping[str, float]]) -> str:
    counts = Counter[str]()
    for node in nodes:
        suffix = " that the autoscaler can add" if isinstance(node, LaunchableNode) else ""
        counts[f"({node.get('CPU', 0):g} CPUs, {node.get('GPU', 0):g} GPUs){suffix}"] += 1
    return ", ".join(f"{count} x {description}" for description, count in counts.items())
