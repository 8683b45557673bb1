"""Runs telemetry and validation after an update, and stores the curves and the best checkpoint."""

import time
from typing import Self

from torch import distributed

from model.tokens.prompt_builder import PromptBuilder
from pipelines.core.curves import MetricHistory, drop_non_finite, read_history, write_history
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.train.best import get_candidate_directory, prune_candidates, select_best_step
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.process_group import wait_for_ranks
from pipelines.train.snapshots import list_snapshot_directories
from pipelines.train.spec import OptimizationSpec
from pipelines.train.telemetry import Telemetry
from pipelines.train.validation import Validator

CURVES_INTERVAL_SECONDS = 60.0
"""The time between writes of the curves, apart from those before a snapshot."""


class TrainingMonitor:
    """Records one attempt's metrics. All ranks must call each method together. Create it with `open`."""

    def __init__(
        self,
        spec: OptimizationSpec,
        model: DistributedModel,
        prompt_builder: PromptBuilder,
        history: MetricHistory,
    ) -> None:
        self._spec = spec
        self._model = model
        self._tokenizer = prompt_builder.tokenizer
        self._history = history
        self._validator = Validator(spec, spec.validation, model, prompt_builder) if spec.validation else None
        self._telemetry: Telemetry | None = None
        self._snapshot_step = 0
        self._last_write_time = time.monotonic()

    @classmethod
    def open(
        cls, spec: OptimizationSpec, model: DistributedModel, prompt_builder: PromptBuilder, step: int
    ) -> Self:
        """Return the monitor of an attempt that resumes after `step`. Later stored metrics are discarded."""
        stored_history = read_history(spec.output_directory) if step else {}
        history = {key: metrics for key, metrics in stored_history.items() if key <= step}
        return cls(spec, model, prompt_builder, history)

    def record_step(self, step: int, training_metrics: dict[str, float] | None) -> dict[str, float]:
        """Call this after every update. Returns the metrics to log at `step`, which may be none."""
        spec = self._spec
        # It starts after the first update, which includes compilation.
        self._telemetry = self._telemetry or Telemetry(self._model.device, step, spec.steps)
        metrics = {}
        if training_metrics:
            metrics = drop_non_finite(training_metrics) | self._telemetry.measure_ranks(step)
            self._history[step] = metrics
        validation = spec.validation.settings if spec.validation else None
        if self._validator and validation and (step % validation.every == 0 or step == spec.steps):
            metrics = metrics | self._validator.compute_metrics()
            self._history[step] = metrics
            self._export_if_best(step, validation.selection_metric)
        is_write_due = time.monotonic() - self._last_write_time > CURVES_INTERVAL_SECONDS
        if metrics:
            self._write_curves(is_write_due or step == spec.steps)
        return metrics

    def prepare_snapshot(self, step: int) -> None:
        """Store the curves. Call this before each snapshot, so that they are complete up to any of them."""
        self._snapshot_step = step
        self._write_curves(True)

    def _write_curves(self, is_due: bool) -> None:
        """Only rank 0's `is_due` counts."""
        if is_due and distributed.get_rank() == 0:
            write_history(self._spec.output_directory, self._history)
            self._last_write_time = time.monotonic()
        wait_for_ranks()

    def _export_if_best(self, step: int, metric: str) -> None:
        output_directory = self._spec.output_directory
        best = select_best_step(self._history, metric)
        if best is None or best.step != step:
            return
        self._model.export_checkpoint(get_candidate_directory(output_directory, step), self._tokenizer)
        if distributed.get_rank() == 0:
            # The latest snapshot may not be listed yet, because it uploads in the background.
            snapshots = list_snapshot_directories(output_directory / SCRATCH_DIRECTORY)
            resumable_steps = [step, self._snapshot_step, *(snapshot_step for snapshot_step, _ in snapshots)]
            prune_candidates(output_directory, self._history, metric, resumable_steps)
