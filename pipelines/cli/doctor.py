"""`prospect doctor`. Each check returns a description, or raises an error that gives the fix."""

import functools
import os
import platform
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from infra.cluster.host import find_existing_ancestor, get_host_memory_bytes
from infra.cluster.resources import LaunchableNode
from infra.environment import has_cluster_address, override_environment
from infra.storage.files import get_scratch_directory, write_bytes
from infra.storage.paths import get_s3_path
from navigation.simulators import SimulatorSettings
from pipelines.core.installation import (
    INSTALL_ADVICE,
    TRAINING_MODULES,
    find_missing_modules,
    require_training,
)
from pipelines.orchestration.cuda import check_cuda, list_gpu_ids, query_driver
from pipelines.orchestration.preflight import NodeResources, check_rendering, get_local_resources
from prospect import __version__
from prospect.errors import InputError, ProspectError

CheckResults = dict[str, dict[str, Any]]


def check_installation(root: Path, simulator: SimulatorSettings) -> dict[str, Any]:
    """Run every check, and return the results under `checks` and the failures' messages under `problems`.

    With `RAY_ADDRESS`, the workers' requirements are checked on the cluster's nodes instead of this machine.
    """
    results = run_checks({"versions": check_versions})
    if has_cluster_address() and not find_missing_modules("ray"):
        results |= run_cluster_checks(simulator)
    else:
        results |= run_node_checks(simulator, get_local_resources())
    results |= run_checks({"storage": lambda: check_storage(root), "tracking": check_tracking})
    return {
        "checks": results,
        "problems": [result["text"] for result in results.values() if not result["ok"]],
    }


def run_cluster_checks(simulator: SimulatorSettings) -> CheckResults:
    """Run the node checks on each live node. A result's name ends with the index of its node."""
    from infra.cluster.connection import connect_cluster, run_on_worker_nodes

    try:
        launchable_count = sum(isinstance(node, LaunchableNode) for node in connect_cluster())
        nodes = run_on_worker_nodes(functools.partial(run_node_checks, simulator))
    except InputError as error:
        return {"cluster": {"ok": False, "text": str(error)}}
    text = f"Nodes that can run workers: {len(nodes)}."
    if launchable_count:
        text += f" The autoscaler can add {launchable_count}, which are not checked."
    results: CheckResults = {"cluster": {"ok": True, "text": text}}
    for index, (host, node_results) in enumerate(nodes):
        for name, result in node_results.items():
            results[f"{name}.{index}"] = result | {"text": f"On {host}: {result['text']}"}
    return results


def run_node_checks(simulator: SimulatorSettings, node: NodeResources) -> CheckResults:
    """Check this machine, whose Ray resources are `node`."""
    gpu_ids = list_gpu_ids(int(node.get("GPU", 0)))
    return run_checks(
        {
            "gpu": lambda: check_gpu(gpu_ids),
            "gl": lambda: check_opengl(simulator, gpu_ids),
            "habitat": lambda: check_habitat(simulator, gpu_ids),
            "memory": describe_memory,
            "disk": check_scratch,
        }
    )


def run_checks(checks: Mapping[str, Callable[[], str]]) -> CheckResults:
    """Return `ok` and `text` for each of `checks`, by name."""
    results: CheckResults = {}
    for name, check in checks.items():
        try:
            results[name] = {"ok": True, "text": check()}
        except ProspectError as error:
            results[name] = {"ok": False, "text": str(error)}
    return results


def check_versions() -> str:
    """List the main packages' versions. A partly installed `train` extra is an error."""
    names = [
        name
        for name in ("torch", "transformers", "pyarrow", *TRAINING_MODULES[:3])
        if not find_missing_modules(name)
    ]
    versions = [f"prospect {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {metadata.version(name)}" for name in names]
    description = ", ".join(versions)
    if find_missing_modules(*TRAINING_MODULES) == list(TRAINING_MODULES):
        return f"{description}. This serves but does not train. {INSTALL_ADVICE}"
    require_training()
    return description


def check_gpu(gpu_ids: Sequence[str]) -> str:
    """Check that torch can use the GPUs or, without `gpu_ids`, that no broken driver is hiding any."""
    if gpu_ids:
        return check_cuda()
    if query_driver() is None and shutil.which("nvidia-smi") and Path("/dev/nvidiactl").exists():
        raise InputError(
            "An NVIDIA driver is installed, but NVML cannot start. `nvidia-smi` gives the cause."
        )
    return "None. The `demo` and `smoke` recipes need none."


def check_opengl(simulator: SimulatorSettings, gpu_ids: Sequence[str]) -> str:
    """Check that the built-in simulator renders on `gpu_ids`, or on the CPU if there are none."""
    if find_missing_modules("moderngl"):
        return "Not needed for serving."
    return check_rendering(simulator.copy_with_overrides({"backend": "builtin"}), gpu_ids)


def check_habitat(simulator: SimulatorSettings, gpu_ids: Sequence[str]) -> str:
    """Check that habitat-sim, if it is installed, renders on `gpu_ids` or on the CPU."""
    if not simulator.python and find_missing_modules("habitat_sim"):
        return "Not installed. Real benchmarks need it: see docs/simulators.md, then pass --python."
    return check_rendering(simulator.copy_with_overrides({"backend": "habitat"}), gpu_ids)


def check_storage(root: Path) -> str:
    """Check that `root` is writable, without creating it."""
    directory = root if get_s3_path(root) else find_existing_ancestor(root)
    probe = directory / f".doctor-{uuid.uuid4().hex}"
    try:
        with override_environment(AWS_MAX_ATTEMPTS="2"):  # The default retries for minutes.
            write_bytes(probe, b"")
            probe.unlink()
    except ProspectError as error:
        raise InputError(f"{error} Check its permissions or credentials, or choose another --out.") from None
    return f"{root} can be written." + ("" if get_s3_path(root) else f" {format_free_space(directory)}")


def check_tracking() -> str:
    """Check that the server at `MLFLOW_TRACKING_URI`, if it is set, responds."""
    if find_missing_modules("mlflow"):
        return "Not needed for serving."
    tracking_uri = os.environ.get("MLFLOW_TRACKING_URI")
    if not tracking_uri:
        return "Each root has its own mlflow.db. MLFLOW_TRACKING_URI names a server instead."
    from mlflow import MlflowClient

    try:
        MlflowClient(tracking_uri).search_experiments(max_results=1)
    except Exception as error:  # Only its type is shown, since its text may hold a password.
        raise InputError(
            f"MLFLOW_TRACKING_URI does not respond ({type(error).__name__}). Start that server, check "
            "MLFLOW_TRACKING_USERNAME and _PASSWORD, or unset it."
        ) from None
    return "MLFLOW_TRACKING_URI responds."


def describe_memory() -> str:
    return f"{get_host_memory_bytes() / 1e9:,.0f} GB of host memory."


def check_scratch() -> str:
    """Check that the scratch directory can be created, and report its free space."""
    try:
        free_space = format_free_space(get_scratch_directory())
    except OSError as error:
        raise InputError(f"Cannot create {error.filename}: {error.strerror}. Set PROSPECT_SCRATCH.") from None
    return f"{free_space} S3 downloads and uploads use it (PROSPECT_SCRATCH)."


def format_free_space(directory: Path) -> str:
    return f"{directory} has {shutil.disk_usage(directory).free / 1e9:,.0f} GB free."
