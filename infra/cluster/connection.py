"""Starts or joins a Ray cluster, and queries its nodes."""

import atexit
import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray._private.state import state as global_state
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from infra.cluster import autoscaling
from infra.cluster.worker_logs import build_worker_setup_hook, disable_terminal_forwarding
from infra.cluster.worker_plugins import add_plugin_setup, stage_plugin_upload
from infra.environment import has_cluster_address, override_environment
from infra.storage.paths import get_s3_path
from prospect.errors import InputError

T = TypeVar("T")

OBJECT_STORE_BYTES = 2**29
"""Workers exchange data through storage, so a local object store carries only descriptions of work."""


def connect_cluster() -> list[dict[str, float]]:
    """Join the cluster at `RAY_ADDRESS`, or start a private one, unless already connected.

    Returns the resources of each live node, then a `LaunchableNode` for each that the autoscaler can add.
    """
    if not ray.is_initialized():
        _initialize_ray()
    nodes = [node["Resources"] for node in get_live_nodes().values()]
    if has_cluster_address():
        nodes += autoscaling.list_launchable_nodes(_query_node_types(), nodes)
    return nodes


def _initialize_ray() -> None:
    scratch_directory = Path(tempfile.mkdtemp(prefix="prospect-"))
    atexit.register(shutil.rmtree, scratch_directory, ignore_errors=True)
    atexit.register(ray.shutdown)  # It runs before the removal, since Ray's processes use the directory.
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    is_local = not has_cluster_address()
    # Plugins may be in the working directory, so they are located before it changes.
    runtime_environment: dict[str, Any] = {
        "worker_process_setup_hook": add_plugin_setup(build_worker_setup_hook(), is_local)
    }
    if not is_local:
        runtime_environment |= stage_plugin_upload(scratch_directory / "plugins")
    # Ray puts the working directory on every worker's import path, where a `model.py` would shadow `model`.
    with contextlib.chdir(scratch_directory), _suppress_stderr(), _block_sighup():
        if is_local:
            _start_private_cluster(scratch_directory, runtime_environment)
        else:
            _join_cluster(runtime_environment)
        disable_terminal_forwarding()
    signal.signal(signal.SIGTERM, sigterm_handler)  # Ray's handler would end the run without a snapshot.
    logging.getLogger("ray.train").setLevel(logging.CRITICAL)  # Failures arrive as exceptions.


def _query_node_types() -> list[autoscaling.NodeType]:
    """Return the autoscaler's worker node types, or none if the cluster does not expose them."""
    head_nodes = [
        node for node in get_live_nodes().values() if autoscaling.HEAD_RESOURCE in node["Resources"]
    ]
    if not head_nodes:
        return []
    if reported_config := global_state.get_cluster_config():
        return autoscaling.parse_node_groups(reported_config.node_group_configs, head_nodes[0]["Resources"])
    gcs_port = str(ray.get_runtime_context().gcs_address).rpartition(":")[2]
    if head_nodes[0]["NodeID"] == ray.get_runtime_context().get_node_id():
        return autoscaling.parse_autoscaler_config(autoscaling.read_autoscaler_config(gcs_port))
    task: Any = ray.remote(autoscaling.read_autoscaler_config)
    try:
        config = ray.get(task.options(**build_node_affinity(head_nodes[0]["NodeID"])).remote(gcs_port))
    except RayError:  # The head node may lack this package, which the preflight check reports.
        return []
    return autoscaling.parse_autoscaler_config(config)


def get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return Ray's record of each live node, by node ID."""
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def ping_nodes(node_ids: Iterable[str]) -> bool:
    """Return whether every node runs a task. Ray can take half a minute to declare a node dead."""
    task: Any = ray.remote(lambda: None)
    try:
        ray.get([task.options(**build_node_affinity(node_id)).remote() for node_id in node_ids])
    except RayError:
        return False
    return True


def run_on_worker_nodes(function: Callable[[dict[str, float]], T]) -> list[tuple[str, T]]:
    """Call `function` with the resources of each live node that has CPUs, on that node.

    Returns the host name and the result of each node.

    The tasks reserve nothing, so they see all of a node's GPUs and do not wait for other jobs.
    """
    # A process that has initialised CUDA must not be reused for a worker with other visible devices.
    task: Any = ray.remote(max_calls=1)(lambda resources: function(resources))
    nodes = {node_id: node for node_id, node in get_live_nodes().items() if node["Resources"].get("CPU")}
    calls = {
        node_id: task.options(**build_node_affinity(node_id)).remote(nodes[node_id]["Resources"])
        for node_id in nodes
    }
    results = []
    for node_id, call in calls.items():
        host = nodes[node_id]["NodeManagerHostname"]
        try:
            results.append((host, ray.get(call)))
        except RayError as error:
            if ping_nodes([node_id]):  # A lost node will run no worker.
                raise InputError(
                    f"A check failed to run on {host}. Every node needs this version of the package "
                    f"and its dependencies.\n{error}"
                ) from None
    return results


def build_node_affinity(node_id: str | None = None) -> dict[str, Any]:
    """Return Ray options that place a task or actor on `node_id`, by default this node, without a CPU."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def require_shared_directory(root: Path) -> None:
    """Raise `InputError` if a live node cannot see the existing directory `root`, and would lose its work."""
    other_node_ids = get_live_nodes().keys() - {ray.get_runtime_context().get_node_id()}
    if get_s3_path(root) or not other_node_ids:
        return
    with tempfile.NamedTemporaryFile(dir=root, prefix=".") as probe:
        task: Any = ray.remote(lambda name: Path(name).exists())
        calls = [
            task.options(**build_node_affinity(node_id)).remote(probe.name) for node_id in other_node_ids
        ]
        if not all(ray.get(calls)):
            raise InputError(
                f"Not every node can see {root}. Give --out an s3:// prefix or a shared directory."
            )


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard the log level that Ray's C++ core prints on standard error. Failures are still raised."""
    with os.fdopen(os.dup(2), "w") as original_stderr, Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), 2)


@contextlib.contextmanager
def _block_sighup() -> Iterator[None]:
    """Block SIGHUP. Ray's processes inherit the mask, so a closed terminal lets the driver save first."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _join_cluster(runtime_environment: dict[str, Any]) -> None:
    try:
        ray.init(runtime_env=runtime_environment, logging_level=logging.ERROR, log_to_driver=True)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot join the cluster at RAY_ADDRESS: {error}") from None


def _start_private_cluster(home: Path, runtime_environment: dict[str, Any]) -> None:
    # Ray's head queries three cloud metadata services unless this file is in its home directory.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    worker_variables = {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # With a lower limit, Ray warns that a sweep's idle actors are an excessive number of workers.
    startup_concurrency = str(4 * (os.cpu_count() or 1))
    with override_environment(
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_worker_maximum_startup_concurrency=startup_concurrency,
    ):
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            runtime_env=runtime_environment | {"env_vars": worker_variables},
            logging_level=logging.ERROR,
            log_to_driver=True,
        )
