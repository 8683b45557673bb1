"""A node with its own mount namespace, in which one path is a different directory from the driver's."""

import socket
import subprocess

import pytest

from tests.cluster.services import create_cluster
from tests.cluster.test_worker_nodes import run_python

pytestmark = pytest.mark.integration

UNSHARE = "unshare", "--map-root-user", "--mount"


@pytest.fixture(scope="module")
def private_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module")
def driver_environment(private_directory):
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("this machine does not allow user namespaces")
    mount = "sh", "-c", 'mount -t tmpfs none "$0" && mkdir "$0/latents" && exec "$@"', private_directory
    with create_cluster() as cluster:
        cluster.start_head("--include-dashboard=false", "--num-gpus=0", wrapper=[*UNSHARE, *mount])
        yield cluster.get_driver_environment()


def test_plan_rejects_only_caches_that_node_cannot_see(driver_environment, private_directory, tmp_path):
    hidden_caches = [private_directory / "latents", private_directory / "shared"]
    for cache in hidden_caches[1], tmp_path / "visible":
        (cache / "teachers").mkdir(parents=True)
        (cache / "teachers/part.parquet").touch()
    overrides = f"cache={hidden_caches[0]}", f"shared_caches=[{tmp_path}/visible, {hidden_caches[1]}]"
    arguments = "plan", "smoke", "resources.workers=1", *overrides, f"--out={tmp_path}/root", "--json"
    problems = run_python(driver_environment, "-m", "pipelines", *arguments)["problems"]
    assert [problem.partition(" is not shared")[0] for problem in problems] == [
        f"in stage cache1: On {socket.gethostname()}: The teacher cache {cache}" for cache in hidden_caches
    ]
    assert list(private_directory.iterdir()) == [hidden_caches[1]]


def test_plan_accepts_new_cache_on_shared_filesystem(driver_environment, tmp_path):
    arguments = "plan", "smoke", "resources.workers=1", f"cache={tmp_path}/new/latents", "--json"
    assert run_python(driver_environment, "-m", "pipelines", *arguments)["problems"] == []
    assert list(tmp_path.iterdir()) == []
