"""Rollout workers, cache workers, nodes and drivers are killed while tasks are in progress."""

import collections
import json
import threading

import pytest

from infra.storage.paths import resolve_path
from infra.storage.sequences import SequenceStore
from pipelines.data.frame_datasets import FrameDataset
from tests.cluster.jobs import STAGE_1_ARGUMENTS
from tests.cluster.services import wait_until

pytestmark = pytest.mark.faults

SKIPPED_STAGES = (
    "unseen",
    "train1",
    "dagger",
    "cache2",
    "train2",
    "stage1",
    "stage2",
    "shuffled",
    "blind",
    "report",
)
STAGES = dict.fromkeys(SKIPPED_STAGES) | {
    "houses": {"houses": 8, "episodes_per_scene": 130},
    "cache1": {"batch": 128},
}
LARGE_RECIPE_ARGUMENTS = "smoke", "simulator.backend=builtin", f"stages={json.dumps(STAGES)}"
"""Five shards of demonstrations, and eight or nine of latents."""


@pytest.fixture(scope="module")
def large_job(submit):
    return submit(*LARGE_RECIPE_ARGUMENTS, "--out=s3://lab/large").wait_for_exit()


def assert_shards_written_once(job, large_job, s3):
    """Check that `job` has the outputs of `large_job`, and wrote no shard or latents twice."""
    output = job.get_output("demonstrations")
    assert output.manifest.files == large_job.get_output("demonstrations").manifest.files
    uploads = [request for request in s3.proxy.requests if (request.method, request.status) == ("PUT", 200)]
    upload_counts = collections.Counter(request.key for request in uploads if "/unfinished/" in request.key)
    assert list(upload_counts.values()) == [1] * 5
    assert len(list((output.directory / "frames").glob("*.parquet"))) == 5

    teachers = job.get_output("cache1").manifest.result["teachers"]
    actual_store = SequenceStore(output.directory.parents[1] / "latents" / teachers)
    expected_store = SequenceStore(resolve_path("s3://lab/large") / "latents" / teachers)
    expected_keys = sorted(dict(FrameDataset.open([output.directory]).iterate_lengths()))
    index_paths = actual_store.directory.glob("*.json")
    assert sorted(key for path in index_paths for key in json.loads(path.read_bytes())) == expected_keys
    for key in expected_keys[::20]:
        assert actual_store.read(key, "spatial") == expected_store.read(key, "spatial")


@pytest.mark.parametrize("target", ["worker", "node"])
def test_stages_with_killed_worker_or_node_write_each_shard_once(
    submit, large_job, cluster, s3, prefix, target
):
    """The kill happens during the upload that would have completed a shard."""
    faulted_stages = set()
    lock = threading.Lock()

    def kill_sender(request):
        stage = next((name for name in ("/unfinished/", "/latents/") if name in request.key), None)
        with lock:
            if request.method != "PUT" or not stage or stage in faulted_stages:
                return None
            sender = cluster.find_sender(request)
            if sender is None:
                return None
            if target == "worker":
                sender.kill()
            elif sender in cluster.find_processes("ray::", cluster.worker_node):
                cluster.worker_node.kill_processes()
            else:
                return None
            faulted_stages.add(stage)
            return "drop"

    s3.proxy.fault = kill_sender
    job = submit(*LARGE_RECIPE_ARGUMENTS, "resources.workers=null", f"--out={prefix}")
    try:
        if target == "node":  # The first stage must finish without the node.
            job.wait_until(lambda: "trajectories" in job.stderr)
            cluster.restart_node()
        assert_shards_written_once(job, large_job, s3)
    finally:
        if target == "node":
            cluster.restart_node()
    assert "/unfinished/" in faulted_stages
    assert "/latents/" in faulted_stages or target == "node"


def test_run_after_killed_driver_reuses_shards_with_other_worker_count(
    submit, large_job, cluster, s3, prefix
):
    job = submit(*LARGE_RECIPE_ARGUMENTS, f"--out={prefix}")
    job.wait_until(lambda: len(list(prefix.glob("demonstrations/*/unfinished/*"))) >= 2)
    for driver in cluster.find_processes("-m pipelines run"):
        driver.kill()
    wait_until(lambda: not cluster.find_processes("ray::MapBatches"))
    assert job.wait_for_exit().code
    assert_shards_written_once(
        submit(*LARGE_RECIPE_ARGUMENTS, "resources.workers=1", f"--out={prefix}"), large_job, s3
    )


def test_task_that_kills_every_worker_fails_stage(submit, cluster, s3, prefix):
    def kill_sender(request):
        if request.method == "PUT" and "/unfinished/" in request.key:
            sender = cluster.find_sender(request)
            if sender:  # Ray Data kills the other tasks itself once one has failed.
                sender.kill()
            return "drop"
        return None

    s3.proxy.fault = kill_sender
    job = submit(*STAGE_1_ARGUMENTS, f"--out={prefix}").wait_for_exit()
    assert job.code == 1, job.stderr
    assert "Workers died on the same work 3 times" in job.stderr
