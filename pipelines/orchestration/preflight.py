"""Checks CUDA, rendering and the teacher cache where the workers will run: here, or on a cluster's nodes."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from infra.cluster.resources import Resources
from infra.environment import has_cluster_address, override_environment
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.orchestration.cuda import check_cuda, list_gpu_ids
from pipelines.teacher_cache.visibility import check_sentinel, create_sentinel, find_sentinel
from prospect.embodiment import Embodiment
from prospect.errors import InputError

NodeResources = Mapping[str, float]


class StageRequirements(NamedTuple):
    """What the workers of the stage `name` need from their nodes."""

    name: str
    resources: Resources
    runs_model: bool
    simulator: SimulatorSettings | None
    """The simulator that the workers start, or None if they do not render."""
    cache_directories: tuple[Path, ...] = ()
    """The teacher cache that its workers use, then the read-only `shared_caches`. Empty if they use none."""


_passed_checks: set[object] = set()
"""Requirements that were met, each with its environment, so that a sweep checks once for all its runs."""


def find_worker_problems(stages: Sequence[StageRequirements]) -> list[InputError]:
    """Return an error for each requirement that a node fails, tagged with the first `stage` it affects."""
    environment = frozenset(os.environ.items())
    keys = {(stage._replace(name=""), environment) for stage in stages}
    if keys <= _passed_checks:
        return []
    if has_cluster_address():
        problems = check_cluster(stages)
    else:
        node = get_local_resources()
        problems = check_node(stages, [node], node)
    errors = []
    for stage_name, message in problems:
        error = InputError(message)
        error.stage = stage_name
        errors.append(error)
    if not errors:
        _passed_checks.update(keys)
    return errors


def get_local_resources() -> NodeResources:
    """Return the CPUs and GPUs that a private Ray cluster on this machine would have."""
    return {"CPU": len(os.sched_getaffinity(0)), "GPU": len(list_gpu_ids())}


def check_cluster(stages: Sequence[StageRequirements]) -> list[tuple[str, str]]:
    """Run `check_node` on each live node, and return stage names with messages that list the hosts.

    Nodes that the autoscaler has yet to add count towards the cluster's size, but cannot be checked.
    """
    from infra.cluster.connection import connect_cluster, run_on_worker_nodes

    hosts_by_problem: dict[tuple[str, str], list[str]] = {}
    with ExitStack() as stack:
        cache_lists = {stage.cache_directories for stage in stages} - {()}
        sentinels = {}
        for cache, *shared_caches in cache_lists:
            sentinels[cache] = stack.enter_context(create_sentinel(cache))
            sentinels |= {directory: find_sentinel(directory) for directory in shared_caches}
        results = run_on_worker_nodes(
            functools.partial(check_node, stages, connect_cluster(), sentinels=sentinels)
        )
    for host, problems in results:
        for problem in problems:
            hosts_by_problem.setdefault(problem, []).append(host)
    return [
        (stage_name, f"On {', '.join(hosts)}: {message}")
        for (stage_name, message), hosts in hosts_by_problem.items()
    ]


def check_node(
    stages: Iterable[StageRequirements],
    nodes: Sequence[NodeResources],
    node: NodeResources,
    sentinels: Mapping[Path, Path | None] | None = None,
) -> list[tuple[str, str]]:
    """Check this machine, which is `node` among `nodes`. Returns a stage name and a message per failure.

    `sentinels` maps a cache directory to a file that the node sees only if it shares it with the driver.
    """
    checks: dict[object, tuple[str, Callable[[], object]]] = {}
    for stage in stages:
        with suppress(InputError):  # A request that fits no node is reported when pools are sized.
            worker = stage.resources.copy_with_overrides({"workers": 1}).build_pool(nodes)
            if worker.cpus > node.get("CPU", 0) or worker.gpus > node.get("GPU", 0):
                continue
            gpu_ids = list_gpu_ids(int(node["GPU"])) if worker.gpus else []
            if stage.runs_model and worker.gpus:
                checks.setdefault("cuda", (stage.name, check_cuda))
            if stage.simulator:
                check = functools.partial(check_rendering, stage.simulator, gpu_ids)
                checks.setdefault((stage.simulator, *gpu_ids), (stage.name, check))
            for directory in stage.cache_directories:
                sentinel = sentinels[directory] if sentinels else None
                if sentinel:
                    sentinel_check = functools.partial(check_sentinel, directory, sentinel)
                    checks.setdefault(directory, (stage.name, sentinel_check))
    problems = []
    for stage_name, run_check in checks.values():
        try:
            run_check()
        except InputError as error:
            problems.append((stage_name, str(error)))
    return problems


def check_rendering(settings: SimulatorSettings, gpu_ids: Sequence[str]) -> str:
    """Start a simulator on each of `gpu_ids`, or on the CPU if there are none, and describe its renderer."""

    def start_simulator(gpu: bool) -> str:
        with Simulator.start(settings, Embodiment(), gpu) as simulator:
            return f"{simulator.name} renders on {simulator.get_renderer_name()}."

    if not gpu_ids or settings.device == "cpu":
        return start_simulator(gpu=False)
    descriptions = []
    for gpu_id in gpu_ids:
        with override_environment(CUDA_VISIBLE_DEVICES=gpu_id):
            descriptions.append(start_simulator(gpu=True))
    return " ".join(dict.fromkeys(descriptions))
