"""A driver that joins a `ray start` cluster: what it checks on the nodes, and what workers inherit."""

import json
import os
import socket
import subprocess
import sys

import pytest

from navigation.simulators.simulator import MESA_VENDOR_FILE
from tests.cluster.services import create_cluster

pytestmark = pytest.mark.integration

METADATA_VARIABLE = "AWS_EC2_METADATA_DISABLED"
ENVIRONMENT_PROGRAM = f"""
import functools, json, os
from infra.cluster.connection import connect_cluster
from infra.cluster.parallel_map import map_tasks
from infra.cluster.resources import WorkerPoolSpec
connect_cluster()
build_worker = functools.partial(functools.partial, os.getenv)
print(json.dumps(list(map_tasks(build_worker, ["{METADATA_VARIABLE}"], WorkerPoolSpec(1, 1, 0)))))
"""


@pytest.fixture(scope="module")
def driver_environment():
    """The node declares a GPU but has only Mesa. The driver has no EGL vendor library at all."""
    with create_cluster() as cluster:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv(METADATA_VARIABLE)
            patch.setenv("CUDA_VISIBLE_DEVICES", "99")  # Hides any real GPU from torch.
            patch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(MESA_VENDOR_FILE))
            cluster.start_head("--include-dashboard=false", "--num-gpus=1")
        yield cluster.get_driver_environment() | {"__EGL_VENDOR_LIBRARY_DIRS": str(cluster.directory)}


def run_python(environment, *arguments):
    """Run Python with `arguments`, and return the JSON that it prints."""
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def plan_smoke(environment, gpu_count):
    resources = f"resources={{workers: 1, gpus: {gpu_count}}}"
    return run_python(environment, "-m", "pipelines", "plan", "smoke", resources, "--json")["problems"]


def test_plan_accepts_driver_without_opengl_when_the_node_renders(driver_environment):
    assert plan_smoke(driver_environment, gpu_count=0) == []


def test_plan_names_the_node_whose_gpu_is_unusable(driver_environment):
    rendering, cuda = plan_smoke(driver_environment, gpu_count=1)
    assert all(f"On {socket.gethostname()}: " in problem for problem in (rendering, cuda))
    assert "compute-only driver" in rendering
    assert "driver" in cuda.lower() or "built without CUDA" in cuda


def test_doctor_checks_the_node_instead_of_the_driver(driver_environment, tmp_path):
    arguments = "doctor", f"--out={tmp_path}", "--json"
    checks = run_python(driver_environment, "-m", "pipelines", *arguments)["checks"]
    assert [name for name, check in checks.items() if not check["ok"]] == ["gpu.0", "gl.0"]
    assert "GB of host memory" in checks["memory.0"]["text"]
    assert "/head/scratch has" in checks["disk.0"]["text"]


def test_workers_of_a_joined_cluster_keep_instance_metadata_enabled(driver_environment):
    assert run_python(driver_environment, "-c", ENVIRONMENT_PROGRAM) == [None]


@pytest.mark.parametrize("address", [{}, {"RAY_ADDRESS": "local"}])
def test_workers_of_a_private_cluster_have_instance_metadata_disabled(address):
    environment = {name: value for name, value in os.environ.items() if name != METADATA_VARIABLE}
    assert run_python(environment | address, "-c", ENVIRONMENT_PROGRAM) == ["true"]
