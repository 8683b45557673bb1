"""Stage 1 of the smoke recipe with injected faults. Its result must match the reference job's."""

import signal
import threading
import time

import pytest

from infra.storage.files import download_cached, remove_directory
from infra.storage.sequences import SequenceStore
from model.loading.checkpoint import Checkpoint
from pipelines.config.loader import load_recipe
from pipelines.core.curves import read_curves
from pipelines.teacher_cache.directories import write_probe
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.snapshots import list_complete_snapshots
from pipelines.train.spec import TrainingSpec
from prospect.settings import derive_seed
from tests.cluster.jobs import (
    INPUT_DIRECTORIES,
    REFERENCE_ROOT,
    STAGE_1_ARGUMENTS,
    copy_root,
    corrupt_byte,
    get_logged_losses,
)
from tests.cluster.services import wait_until
from tests.pipelines.commands import assert_same_weights, read_weights

pytestmark = pytest.mark.faults


@pytest.fixture
def submit_training(submit, reference_job, prefix):
    """A function that submits `train1` with overridden `settings`, into a root that has its inputs."""
    copy_root(reference_job, prefix, *INPUT_DIRECTORIES)

    def submit_job(*settings, options=()):
        overrides = (f"stages.train1.{setting}" for setting in settings)
        return submit(*STAGE_1_ARGUMENTS, *overrides, *options, f"--out={prefix}")

    return submit_job


@pytest.fixture
def assert_matches_reference(reference_job, mlflow, prefix):
    """Equal losses at every step imply the same samples in the same order."""

    def assert_job_matches(job):
        assert job.get_output("train1").manifest.files == reference_job.get_output("train1").manifest.files
        assert get_logged_losses(mlflow.uri, prefix) == get_logged_losses(mlflow.uri, REFERENCE_ROOT)
        stored_losses = read_curves(job.get_output("train1").directory)["loss"]
        assert stored_losses == sorted(get_logged_losses(mlflow.uri, REFERENCE_ROOT))

    return assert_job_matches


class LatentReadMonitor:
    """Counts the reads of teacher latents, and delays them so that a test has time to inject a fault."""

    def __init__(self):
        self.requests = []

    def delay_read(self, request):
        if "/latents/" in request.key and request.key.endswith(".parquet"):
            time.sleep(0.1)
            self.requests.append(request)

    def has_progress(self):
        """Return whether the workers have completed some steps since `requests` was cleared."""
        return len(self.requests) > 500


@pytest.fixture
def monitor(s3):
    monitor = LatentReadMonitor()
    s3.proxy.fault = monitor.delay_read
    return monitor


def list_snapshots(root):
    directories = root.glob("train1/*/unfinished")
    return [snapshot for directory in directories for snapshot in list_complete_snapshots(directory)]


def find_workers(cluster):
    return cluster.find_processes("RayTrainWorker")


def download_weights(job):
    return read_weights(download_cached(job.get_output("train1").directory))


def test_training_with_five_killed_workers_matches_reference(
    submit_training, cluster, monitor, assert_matches_reference, prefix, s3
):
    job = submit_training()
    for kill_count in range(5):
        job.wait_until(monitor.has_progress)
        find_workers(cluster)[kill_count % 2].kill()
        job.wait_until(lambda: job.stderr.count("A worker failed") > kill_count)  # noqa: B023
        monitor.requests.clear()
    assert not list_snapshots(prefix)
    wait_until(lambda: len(cluster.find_processes("ray::DriverChannel")) == 1, 60)
    s3.proxy.fault = None
    assert_matches_reference(job)


def test_training_killed_during_uploads_resumes_from_complete_snapshots(
    submit_training, cluster, s3, prefix, assert_matches_reference
):
    worker_killed = threading.Event()
    upload_blocked = threading.Event()

    def inject_fault(request):
        if request.method == "PUT" and request.key.endswith("rank-1.safetensors"):
            if "/step-15-" in request.key and not worker_killed.is_set():
                cluster.find_sender(request).kill()
                worker_killed.set()
                return "drop"
            if "/step-30-" in request.key and not upload_blocked.is_set():
                upload_blocked.set()
                wait_until(lambda: s3.proxy.fault is None)
                return "drop"
        return None

    s3.proxy.fault = inject_fault
    job = submit_training("snapshot_every=5")
    job.wait_until(upload_blocked.is_set)
    assert "Resuming after step 10," in job.stderr
    # The incomplete snapshot of step 30 has pruned nothing.
    assert [snapshot.step for snapshot in list_snapshots(prefix)] == [20, 25]
    time.sleep(2)  # Let the logged losses reach MLflow.
    for driver in cluster.find_processes("-m pipelines run"):
        driver.kill()
    assert job.wait_for_exit().code == 128 + signal.SIGKILL
    wait_until(lambda: not find_workers(cluster))
    s3.proxy.fault = None
    resumed_job = submit_training("snapshot_every=5")  # It waits for the killed driver's lease to expire.
    assert_matches_reference(resumed_job)
    assert "Resuming after step 25," in resumed_job.stderr


def test_training_on_worker_sigterm_saves_snapshot_and_counts_no_failure(
    submit_training, cluster, monitor, assert_matches_reference, s3
):
    job = submit_training("restarts=0")
    job.wait_until(monitor.has_progress)
    find_workers(cluster)[1].terminate()
    job.wait_until(lambda: "Resuming after step" in job.stderr)
    s3.proxy.fault = None
    assert_matches_reference(job)


@pytest.mark.parametrize("is_drained", [True, False])
def test_training_after_node_loss_continues_on_remaining_node(
    submit_training, cluster, monitor, reference_job, s3, is_drained
):
    job = submit_training("restarts=0", options=["resources.workers=null"])
    job.wait_until(monitor.has_progress)
    try:
        if is_drained:
            cluster.worker_node.process.terminate()
            job.wait_until(lambda: "pre-empted" in job.stderr)
        else:
            cluster.worker_node.kill_processes()
            s3.proxy.fault = None
            job.wait_until(lambda: "A node was lost" in job.stderr)
        s3.proxy.fault = None
        actual_weights = download_weights(job)
    finally:
        cluster.restart_node()
    assert_same_weights(actual_weights, download_weights(reference_job))
    assert ("Resuming after step" in job.stderr) == is_drained


def test_stopped_job_with_corrupt_snapshot_resumes_previous_on_one_rank(
    submit_training, monitor, reference_job, mlflow, prefix, s3
):
    settings = "snapshot_minutes=0.02", "export_every=30"
    detached_summary = submit_training(*settings, options=["--detach"]).summary
    attached_job = submit_training(*settings)
    attached_job.wait_until(lambda: monitor.has_progress() and list_snapshots(prefix))
    assert f"Found the job {detached_summary['job']}" in attached_job.stderr
    assert "running other settings" in submit_training("steps=3").wait_for_exit().stderr
    assert submit_training(options=["--stop"]).summary == detached_summary
    assert attached_job.wait_for_exit().code == 143
    s3.proxy.fault = None

    older, newer = list_snapshots(prefix)
    assert newer.step == max(get_logged_losses(mlflow.uri, prefix))[0]
    corrupt_byte(newer.directory / "rank-1.safetensors")
    job = submit_training(*settings, "resources.workers=1")
    actual_weights = download_weights(job)
    assert f"{newer.directory}/rank-1.safetensors is corrupt" in job.stderr
    assert f"Resuming after step {older.step}, on 1 workers" in job.stderr
    assert_same_weights(actual_weights, download_weights(reference_job))
    expected_losses = dict(get_logged_losses(mlflow.uri, REFERENCE_ROOT))
    assert all(
        loss == pytest.approx(expected_losses[step], rel=1e-4)
        for step, loss in get_logged_losses(mlflow.uri, prefix)
    )
    assert Checkpoint.open(
        download_cached(job.get_output("train1").directory / "exports/step-30")
    ).load_policy()


def test_training_in_short_s3_and_mlflow_outage_continues(
    submit_training, monitor, s3, mlflow, assert_matches_reference
):
    job = submit_training("snapshot_every=5")
    job.wait_until(monitor.has_progress)
    mlflow.kill_processes()
    try:
        for fault in 503, "drop":
            s3.proxy.fault = lambda _, fault=fault: fault
            time.sleep(6)
        s3.proxy.fault = None
        assert job.wait_for_exit().code == 0, job.stderr
    finally:
        mlflow.start()
    assert "A worker failed" not in job.stderr
    assert "MLflow is out of reach" in job.stderr
    assert_matches_reference(submit_training())


def test_training_in_long_s3_outage_fails_and_resumes(
    submit_training, monitor, s3, prefix, cluster, assert_matches_reference
):
    job = submit_training("snapshot_every=2", options=["--env=AWS_MAX_ATTEMPTS=2"])
    job.wait_until(lambda: list_snapshots(prefix))
    s3.proxy.fault = lambda _: 503
    assert job.wait_for_exit().code == 1
    assert "S3 failed at s3://lab" in job.stderr
    assert "Traceback" not in job.stderr
    wait_until(lambda: not find_workers(cluster), 60)
    s3.proxy.fault = None
    assert_matches_reference(submit_training())


def test_training_with_non_finite_loss_retains_last_finite_snapshot(submit_training, reference_job, prefix):
    card = Checkpoint.open(download_cached(reference_job.get_output("train1").directory)).card
    stage = load_recipe("smoke").stages["train1"]
    trajectories = [reference_job.get_output("demonstrations").directory]
    cache_directory = prefix / "latents" / card.teachers
    spec = TrainingSpec(
        stage,
        card,
        derive_seed(0, "train1"),
        40,
        trajectories,
        [],
        cache_directory,
        start=None,
        output_directory=prefix,
    )
    loader = TrainingDataLoader.open(spec)
    first_step_keys = {sample_spec.key for sample_spec in loader.select_samples(0)}
    second_step_keys = {sample_spec.key for sample_spec in loader.select_samples(1)}
    key = min(second_step_keys - first_step_keys)
    store = SequenceStore(cache_directory)
    nan_rows = {
        name: [b"\xff" * len(row) for row in store.read(key, name)] for name in ("semantic", "spatial")
    }
    nan_directory = prefix / "nan_latents" / card.teachers
    write_probe(card.model, nan_directory, "cpu")  # Otherwise the cache is rejected before training starts.
    SequenceStore(nan_directory).add_sequences(list(nan_rows), [(key, nan_rows)])

    caches = [f"cache={prefix}/nan_latents", f"shared_caches={prefix}/latents"]
    job = submit_training("snapshot_every=1", options=caches).wait_for_exit()
    assert job.code == 1, job.stderr
    assert job.stderr.count("The loss is nan at step 2") == 1, job.stderr
    assert [snapshot.step for snapshot in list_snapshots(prefix)] == [1]
    remove_directory(prefix / "nan_latents")
    resumed_job = submit_training(options=caches)
    assert (
        resumed_job.get_output("train1").manifest.files == reference_job.get_output("train1").manifest.files
    )
    assert "Resuming after step 1," in resumed_job.stderr
