"""A pool that only the autoscaler's future nodes can hold is waited for."""

import json
import os
import secrets
import subprocess
import sys

import pytest
from ray.core.generated.autoscaler_pb2 import NodeGroupConfig

from infra.cluster.autoscaling import (
    HEAD_RESOURCE,
    MAX_NODES_PER_TYPE,
    NodeType,
    list_launchable_nodes,
    parse_autoscaler_config,
    parse_node_groups,
)
from infra.cluster.resources import Resources, WorkerPoolSpec
from prospect.errors import InputError
from tests.cluster.services import BIN_DIRECTORY, Server, find_free_port, wait_until

HEAD = {HEAD_RESOURCE: 1.0}
GPU_NODE = {"CPU": 16.0, "GPU": 4.0}
DRIVER = """
import functools, pathlib, sys
from infra.cluster.connection import get_live_nodes
from infra.cluster.parallel_map import map_tasks
from infra.cluster.resources import Resources
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.preflight import StageRequirements, find_worker_problems

assert find_worker_problems([StageRequirements("stage", Resources(), False, None)]) == []
with RunEnvironment(pathlib.Path(sys.argv[1])) as environment:
    assert not any(node["Resources"].get("CPU") for node in get_live_nodes().values())
    pool = Resources().build_pool(environment.nodes)
    with environment.reserve_resources(pool):
        print(list(map_tasks(functools.partial(functools.partial, print), ["on the new node"], pool)))
    Resources(workers=2).build_pool(environment.nodes)
"""


def list_nodes(live_workers):
    live_nodes = [HEAD, *live_workers]
    return [*live_nodes, *list_launchable_nodes([NodeType(16, 4, 3)], live_nodes)]


@pytest.mark.parametrize(
    ("live_workers", "resources", "expected"),
    [
        ([], Resources(), WorkerPoolSpec(4, 1, 1)),
        ([], Resources(workers=12), WorkerPoolSpec(12, 1, 1)),
        ([GPU_NODE] * 2, Resources(), WorkerPoolSpec(8, 1, 1)),
        ([GPU_NODE] * 2, Resources(workers=12), WorkerPoolSpec(12, 1, 1)),
    ],
)
def test_build_pool_counts_launchable_nodes(live_workers, resources, expected):
    assert resources.build_pool(list_nodes(live_workers)) == expected


@pytest.mark.parametrize("live_workers", [[], [GPU_NODE] * 2])
@pytest.mark.parametrize("resources", [Resources(workers=13), Resources(gpus=5), Resources(cpus=17)])
def test_build_pool_beyond_autoscaler_limits_is_rejected(live_workers, resources):
    with pytest.raises(InputError, match=r"\(16 CPUs, 4 GPUs\) that the autoscaler can add"):
        resources.build_pool(list_nodes(live_workers))


def test_build_pool_without_worker_nodes_or_node_types_is_as_requested():
    head_only = [{"memory": 2.0**30}]
    assert Resources(workers=16, gpus=1, cpus=4).build_pool(head_only) == (16, 4, 1)
    with pytest.raises(InputError, match=r"Set resources\.gpus"):
        Resources().build_pool(head_only)


def test_parse_autoscaler_config_applies_cluster_limit_and_skips_head():
    node_types = {
        "head": {"resources": {"CPU": 2}},
        "cpu": {"resources": {"CPU": 8}},
        "gpu": {"resources": GPU_NODE, "max_workers": 2},
    }
    config = {"max_workers": 5, "head_node_type": "head", "available_node_types": node_types}
    assert parse_autoscaler_config(config) == [(2, 0, 0), (8, 0, 5), (16, 4, 2)]
    assert parse_autoscaler_config({}) == []


def test_parse_node_groups_bounds_unlimited_group_and_skips_head():
    groups = [
        NodeGroupConfig(resources={"CPU": 2}, max_count=1),
        NodeGroupConfig(resources={"CPU": 8}, max_count=-1),
    ]
    assert parse_node_groups(groups, {"CPU": 2.0}) == [(8, 0, MAX_NODES_PER_TYPE)]


@pytest.fixture
def cluster_variables(tmp_path_factory):
    """Start a head without CPUs, whose fake autoscaler can add one node, and yield a driver's variables.

    `ray.cluster_utils.AutoscalingCluster` is not used, because it stops every Ray process on the machine.
    """
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray queries cloud metadata services.
    port = find_free_port()
    address = f"127.0.0.1:{port}"
    worker_resources = {"CPU": 1, "object_store_memory": 2**27}
    command_kinds = (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    )
    config = {f"{kind}_commands": [] for kind in command_kinds}
    config |= {
        "cluster_synced_files": [],
        "cluster_name": "test",
        "max_workers": 1,
        "idle_timeout_minutes": 10,
        "upscaling_speed": 1,
        "auth": {},
        "file_mounts": {},
        "provider": {
            "type": "fake_multinode",
            "gcs_address": address,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker_resources, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }
    (home / "autoscaling.json").write_text(json.dumps(config))
    variables = {
        "HOME": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then listens only on loopback.
    }
    command = [
        BIN_DIRECTORY / "ray",
        "start",
        "--head",
        "--block",
        "--include-dashboard=false",
        f"--temp-dir={home}/r",
    ]
    command += [
        "--node-ip-address=127.0.0.1",
        f"--port={port}",
        f"--ray-client-server-port={find_free_port()}",
    ]
    command += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
    command += ["--num-cpus=0", "--num-gpus=0", f"--object-store-memory={2**27}"]
    command += [f"--autoscaling-config={home}/autoscaling.json"]
    autoscaler_variables = {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "0",
    }
    head = Server(command, home / "log", variables | autoscaler_variables)
    head.start()
    try:
        wait_until(
            lambda: "Ray runtime started" in (home / "log").read_text() or head.process.poll() is not None
        )
        assert head.process.poll() is None, (home / "log").read_text()
        yield variables | {"RAY_ADDRESS": address}
    finally:
        head.kill_processes()


@pytest.mark.integration
def test_run_on_cluster_without_workers_waits_for_autoscaler(cluster_variables, tmp_path):
    command = [sys.executable, "-c", DRIVER, tmp_path]
    result = subprocess.run(
        command, env=os.environ | cluster_variables, capture_output=True, text=True, timeout=150
    )
    assert result.stdout.splitlines() == ["[None]"], result.stderr
    assert "2 workers with 1 CPUs and 0 GPUs each do not fit" in result.stderr
    (log_path,) = tmp_path.glob("worker-logs/*.log")
    assert "on the new node" in log_path.read_text()
    assert "Pending Demands" not in log_path.read_text()
