"""A Ray Train worker. It runs the stage's trainer, and adds reporting, snapshots and stop requests."""

import math
import os
import pkgutil
import socket
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import ray
import torch
from ray import train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device
from torch import distributed

from pipelines.config.stages.train import EXPORTS_DIRECTORY
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.train.driver_channel import MetricsReport
from pipelines.train.failures import translate_repeatable_errors
from pipelines.train.out_of_memory import translate_out_of_memory
from pipelines.train.process_group import COLLECTIVE_TIMEOUT, init_process_group, wait_for_ranks
from pipelines.train.sigterm import SIGTERM_RECEIVED
from pipelines.train.snapshots import write_snapshot
from pipelines.train.spec import PreemptedError, TrainingAttempt

if TYPE_CHECKING:
    from pipelines.train.base_trainer import BaseTrainer
    from pipelines.train.monitor import TrainingMonitor

STOP_POLL_INTERVAL_SECONDS = 1.0
"""The minimum time between checks for the driver's stop request and for Ray's pre-emption notice."""


def run_worker(attempt: TrainingAttempt, channel: Any) -> None:
    """Run this rank's part of `attempt`. `channel` is the handle of the driver's `DriverChannel` actor."""
    os.environ["DS_ACCELERATOR"] = "cuda" if attempt.use_gpu else "cpu"  # DeepSpeed reads this on import.
    with translate_repeatable_errors(), translate_out_of_memory():
        from pipelines.train.monitor import TrainingMonitor

        trainer_class = pkgutil.resolve_name(attempt.spec.TRAINER)
        _join_process_group(attempt.use_gpu)
        trainer = trainer_class.from_spec(attempt.spec, get_device())
        if attempt.snapshot:
            trainer.restore_snapshot(attempt.snapshot)
        monitor = TrainingMonitor.open(attempt.spec, trainer.model, trainer.prompt_builder, trainer.step)
        upload_executor = ThreadPoolExecutor(1)
        _WorkerLoop(attempt, trainer, monitor, channel, upload_executor).run()
        upload_executor.shutdown()  # The checkpoint is exported, so a failed upload no longer matters.


class _WorkerLoop:
    """Runs the updates. Between two of them, the ranks agree on whether to save a snapshot or to stop."""

    def __init__(
        self,
        attempt: TrainingAttempt,
        trainer: "BaseTrainer",
        monitor: "TrainingMonitor",
        channel: Any,
        upload_executor: Executor,
    ) -> None:
        self._attempt = attempt
        self._spec = attempt.spec
        self._trainer = trainer
        self._monitor = monitor
        self._channel = channel
        self._upload_executor = upload_executor
        self._upload: Future[None] | None = None
        self._last_snapshot_time = time.monotonic()
        self._last_poll_time = -math.inf

    def run(self) -> None:
        trainer = self._trainer
        for training_metrics in trainer.iterate_updates():
            with trainer.pause_clock():
                metrics = self._monitor.record_step(trainer.step, training_metrics)
            if metrics and distributed.get_rank() == 0:
                ray.get(self._channel.add_report.remote(MetricsReport(trainer.step, metrics)))
            if trainer.step < self._spec.steps:
                self._finish_step()
        trainer.export_checkpoint(self._spec.output_directory)
        trainer.model.save_optimizer_state()

    def _finish_step(self) -> None:
        """Export and save as the settings require. Raise `PreemptedError` if any rank must stop."""
        stage = self._spec.stage
        step = self._trainer.step
        now = time.monotonic()
        if self._upload and self._upload.done():
            self._upload.result()  # Raises the error of a failed upload.
        if stage.export_every and step % stage.export_every == 0:
            self._trainer.export_checkpoint(self._spec.output_directory / EXPORTS_DIRECTORY / f"step-{step}")
        should_stop, should_save, should_poll = _all_reduce_flags(
            SIGTERM_RECEIVED.is_set(),
            now - self._last_snapshot_time > 60 * stage.snapshot_minutes,
            now - self._last_poll_time > STOP_POLL_INTERVAL_SECONDS,
        )
        if should_poll:
            self._last_poll_time = now
            is_draining = train.get_preemption_info() is not None  # All ranks must call this together.
            (should_stop,) = _all_reduce_flags(
                should_stop or is_draining or ray.get(self._channel.poll_stop_request.remote())
            )
        is_snapshot_step = stage.snapshot_every and step % stage.snapshot_every == 0
        if should_stop or should_save or is_snapshot_step:
            self._save_snapshot()
        if should_stop:
            self._wait_for_upload()
            wait_for_ranks()  # Ray kills all ranks when the first one raises, so all must have uploaded.
            raise PreemptedError

    def _save_snapshot(self) -> None:
        """Wait for the previous upload, write this rank's file, and upload it in the background."""
        self._monitor.prepare_snapshot(self._trainer.step)
        self._wait_for_upload()
        name = f"step-{self._trainer.step}-{self._attempt.name}"
        self._upload = write_snapshot(
            self._spec.output_directory / SCRATCH_DIRECTORY / name,
            distributed.get_rank(),
            distributed.get_world_size(),
            self._trainer.save_snapshot,
            self._upload_executor,
        )
        self._last_snapshot_time = time.monotonic()

    def _wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()


def _all_reduce_flags(*flags: bool) -> list[bool]:
    """Return, for each of `flags`, whether it is true on any rank."""
    counts = torch.tensor(flags, dtype=torch.int32, device=get_device())
    distributed.all_reduce(counts)
    return counts.bool().tolist()


def _join_process_group(use_gpu: bool) -> None:
    """Form the process group, with a rendezvous store that listens only on rank 0's cluster address."""
    context = train.get_context()
    rank = context.get_world_rank()
    world_size = context.get_world_size()
    local_rank = get_device().index if use_gpu else context.get_local_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_RANK=str(local_rank))
    if use_gpu:
        torch.cuda.set_device(get_device())
    address = None
    listen_fd = None
    if rank == 0:
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        address = listener.getsockname()
        listen_fd = listener.detach()
    host, port = broadcast_from_rank_zero(address)
    store = distributed.TCPStore(
        host, port, world_size, is_master=rank == 0, timeout=COLLECTIVE_TIMEOUT, master_listen_fd=listen_fd
    )
    init_process_group("nccl" if use_gpu else "gloo", store, rank, world_size)
