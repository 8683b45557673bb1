"""Servers and the reference job, shared by the tests of this directory."""

import os
import shutil
import sys
import uuid

import pytest

from infra.storage.paths import resolve_path
from infra.storage.s3 import get_s3_client
from tests.cluster.jobs import REFERENCE_ROOT, STAGE_1_ARGUMENTS, Command
from tests.cluster.services import CONFLICTING_AWS_PREFIXES, MlflowServer, S3Service, create_cluster


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    program = shutil.which("minio", path=f"{sys.prefix}/minio/bin:{os.environ['PATH']}")
    if not program:
        pytest.skip("no S3 server: put MinIO on the PATH, or run `make minio`")
    directory = tmp_path_factory.mktemp("s3")
    service = S3Service(program, directory)
    service.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(CONFLICTING_AWS_PREFIXES)]:
            patch.delenv(name)
        for name, value in (service.variables | {"PROSPECT_SCRATCH": str(directory / "scratch")}).items():
            patch.setenv(name, value)
        get_s3_client.cache_clear()
        get_s3_client().create_bucket(Bucket="lab")
        yield service
    get_s3_client.cache_clear()
    service.server.kill_processes()
    shutil.rmtree(directory)


@pytest.fixture
def prefix(s3):
    """An empty S3 prefix whose name needs quoting."""
    s3.proxy.requests.clear()
    yield resolve_path(f"s3://lab/{uuid.uuid4().hex[:6]}/a [run] 100%")
    s3.proxy.fault = None


@pytest.fixture(scope="package")
def mlflow(tmp_path_factory, s3):
    server = MlflowServer(tmp_path_factory.mktemp("mlflow"), "s3://lab/artifacts")
    server.start()
    yield server
    server.kill_processes()


@pytest.fixture(scope="package")
def cluster(s3):
    """Two nodes with one CPU each."""
    with create_cluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="package")
def submit(cluster, mlflow):
    def submit_job(*arguments, **variables):
        variables = {"RAY_AUTH_TOKEN": cluster.token, "MLFLOW_TRACKING_URI": mlflow.uri} | variables
        return Command("submit", *arguments, f"--address={cluster.url}", **variables)

    return submit_job


@pytest.fixture(scope="package")
def reference_job(submit):
    """The smoke recipe up to its first checkpoint, run without faults on two nodes, with its root on S3."""
    job = submit(*STAGE_1_ARGUMENTS, f"--out={REFERENCE_ROOT}").wait_for_exit()
    assert job.code == 0, job.stderr
    return job
