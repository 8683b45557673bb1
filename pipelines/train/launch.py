"""The driver's side of Ray Train. Neither this module nor Ray's controller imports torch.

Ray Train schedules the workers, monitors them, detects draining nodes, stops the group when a worker fails
and returns the workers' exceptions. `launch_training` decides whether to restart, because the retries of
`FailureConfig` cannot express these rules:

- `restarts` limits the failures since the last snapshot. Ray never resets its count for `max_failures`.
- SIGTERM to a worker, and a node that is lost without draining, are not failures. Ray counts both.
- An error that would repeat, which workers raise as a `ProspectError`, ends the stage at once. Ray retries
  every worker exception.
- The number of workers follows the live nodes, but only at a restart. Ray's elastic scaling also restarts
  a healthy group when nodes are added, without a signal on which the workers could save a snapshot.
"""

import logging
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

import ray
from ray import train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.config import FailureConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from infra.cancellation import raise_if_cancelled
from infra.cluster.connection import build_node_affinity, connect_cluster, get_live_nodes, ping_nodes
from infra.cluster.log_tags import get_log_tag, tag_worker_output
from infra.cluster.resources import Resources, WorkerPoolSpec
from pipelines.core.outputs import SCRATCH_DIRECTORY, quarantine_file
from pipelines.train.driver_channel import DriverChannel
from pipelines.train.sigterm import install_sigterm_handler
from pipelines.train.snapshots import list_complete_snapshots
from pipelines.train.spec import OptimizationSpec, PreemptedError, TrainingAttempt
from prospect.errors import CorruptFileError, InputError, ProspectError

logger = logging.getLogger(__name__)

MetricsCallback = Callable[[int, dict[str, float]], None]

POLL_INTERVAL_SECONDS = 0.25
CAPACITY_ERROR_NAMES = ("WorkerGroupStartupTimeoutError", "InsufficientClusterResourcesError")
"""Ray Train's private exceptions for a worker group that the cluster cannot schedule yet."""


def launch_training(
    spec: OptimizationSpec, pool: WorkerPoolSpec, resources: Resources, on_metrics: MetricsCallback
) -> None:
    """Train from the latest snapshot to the last step, and call `on_metrics(step, metrics)` for each report.

    The first attempt uses `pool`. Each restart builds a new pool from `resources` and the live nodes. If the
    cluster cannot schedule the pool, for example because it autoscales from zero, this waits without a limit.
    """
    snapshots_directory = spec.output_directory / SCRATCH_DIRECTORY
    failure_count = 0
    saved_step = 0
    while True:
        raise_if_cancelled()
        node_ids = get_live_nodes().keys()
        try:
            snapshots = list_complete_snapshots(snapshots_directory)
            snapshot = snapshots[-1] if snapshots else None
            if snapshot:
                logger.info(f"Resuming after step {snapshot.step:,}, on {pool.workers} workers.")
                if snapshot.step > saved_step:
                    saved_step = snapshot.step
                    failure_count = 0
            attempt = TrainingAttempt(spec, snapshot, name=uuid.uuid4().hex[:8], use_gpu=bool(pool.gpus))
            _run_attempt(attempt, pool, on_metrics)
            return
        except CorruptFileError as error:
            if snapshots_directory not in error.path.parents:
                raise
            logger.warning(f"{error} Falling back to the previous snapshot.")
            quarantine_file(error.path)
        except (PreemptedError, train.PreemptionError):
            logger.warning("A worker was pre-empted.")
        except train.TrainingFailedError as error:
            if _is_capacity_error(error):
                logger.info(f"Waiting for the cluster to have capacity for {pool.workers} workers.")
            elif not ping_nodes(node_ids):
                logger.warning("A node was lost.")
            else:
                failure_count += 1
                if failure_count > spec.stage.restarts:
                    raise ProspectError(
                        f"Training failed {failure_count} times without a new snapshot, which exceeds "
                        f"restarts={spec.stage.restarts}. {error}"
                    ) from None
                last_line = str(error).strip().splitlines()[-1]
                logger.warning(f"A worker failed: {last_line}")
        with suppress(InputError):  # If the workers no longer fit, keep the pool and wait for nodes.
            pool = resources.build_pool(connect_cluster())


def _is_capacity_error(error: train.TrainingFailedError) -> bool:
    cause = getattr(error, "controller_failure", None)
    return type(cause).__name__ in CAPACITY_ERROR_NAMES


def _run_attempt(attempt: TrainingAttempt, pool: WorkerPoolSpec, on_metrics: MetricsCallback) -> None:
    """Run one worker group until it ends. On an interrupt, wait for its snapshot and then re-raise."""
    channel: Any = ray.remote(DriverChannel).options(**build_node_affinity()).remote()
    result: futures.Future[None] = futures.Future()
    log_tag = get_log_tag()  # It is not visible in the thread below.

    def run_trainer() -> None:
        try:
            _fit_trainer(attempt, pool, channel, log_tag)
            result.set_result(None)
        except BaseException as error:
            result.set_exception(error)

    # In the main thread, Ray would install a SIGINT handler that exits with status 0.
    threading.Thread(target=run_trainer, daemon=True).start()
    try:
        _forward_metrics(channel, result, on_metrics)
    except KeyboardInterrupt:
        if ray.get(channel.request_stop.remote()):
            logger.info("Saving a snapshot. Interrupt again to stop at once.")
            _forward_metrics(channel, result, on_metrics)
        raise
    finally:
        ray.kill(channel)  # Ray never frees an actor whose handle was pickled.
    try:
        result.result()
    except train.WorkerGroupError as error:
        for worker_error in error.worker_failures.values():
            if isinstance(worker_error, ProspectError):  # Keep its type, message and exit code.
                raise worker_error from None
        raise


def _forward_metrics(channel: Any, result: futures.Future[None], on_metrics: MetricsCallback) -> None:
    """Pass the reports in `channel` to `on_metrics` until `result` is done."""
    is_done = False
    while not is_done:
        raise_if_cancelled()
        futures.wait([result], POLL_INTERVAL_SECONDS)
        is_done = result.done()  # Read before the reports, so that the last of them is not missed.
        for step, metrics in ray.get(channel.pop_reports.remote()):
            on_metrics(step, metrics)


def _fit_trainer(attempt: TrainingAttempt, pool: WorkerPoolSpec, channel: Any, log_tag: str | None) -> None:
    def train_on_worker() -> None:
        tag_worker_output(log_tag)
        from pipelines.train.worker import run_worker

        run_worker(attempt, channel)

    worker_resources = {"CPU": pool.cpus}
    if pool.gpus:
        worker_resources["GPU"] = pool.gpus
    scaling_config = train.ScalingConfig(
        num_workers=min(pool.workers, attempt.spec.max_workers),
        use_gpu=attempt.use_gpu,
        resources_per_worker=worker_resources,
    )
    # This directory holds only Ray Train's own state. Snapshots go to the stage's output directory.
    with tempfile.TemporaryDirectory(prefix="prospect-") as storage_path:
        run_config = train.RunConfig(
            name=attempt.name,
            storage_path=storage_path,
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        )
        trainer = DataParallelTrainer(
            train_on_worker,
            backend_config=_TrainingBackendConfig(),
            scaling_config=scaling_config,
            run_config=run_config,
        )
        trainer.fit()


class _TrainingBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs.

    def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
        worker_group.execute(install_sigterm_handler)  # `execute` runs in each worker's main thread.


class _TrainingBackendConfig(BackendConfig):
    """Replaces Ray's `TorchConfig`, whose rendezvous store listens on every network interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _TrainingBackend
