"""Selects the best validated step, and stores its checkpoint.

A step that is the best so far is exported as a candidate in the scratch directory. The curves alone determine
the best step, so a restart, which truncates them, needs no other state.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from infra.storage.files import list_files, remove_directory, translate_write_errors
from pipelines.config.stages.train import BEST_DIRECTORY
from pipelines.config.stages.validation import MAXIMIZED_METRICS
from pipelines.core.curves import VALIDATION_PREFIX, MetricHistory
from pipelines.core.outputs import SCRATCH_DIRECTORY


class BestStep(NamedTuple):
    """The validated step with the best `metric`. `value` is None if no validation could compute it."""

    step: int
    metric: str
    value: float | None


def select_best_step(history: MetricHistory, metric: str, last_step: float = math.inf) -> BestStep | None:
    """Return the best validation in `history` up to `last_step`, or None if there is none.

    Of equal values the latest wins. A rollout metric over fewer episodes loses to one over more.
    """
    name = VALIDATION_PREFIX + metric
    sign = 1 if metric in MAXIMIZED_METRICS else -1

    def get_sort_key(step: int) -> tuple[bool, float, float, int]:
        metrics = history[step]
        missing_count = 0 if metric.startswith("loss") else metrics.get(f"{VALIDATION_PREFIX}missing", 0)
        return name in metrics, -missing_count, sign * metrics.get(name, 0), step

    steps = [
        step
        for step, metrics in history.items()
        if step <= last_step and any(key.startswith(VALIDATION_PREFIX) for key in metrics)
    ]
    if not steps:
        return None
    best_step = max(steps, key=get_sort_key)
    return BestStep(best_step, metric, history[best_step].get(name))


def get_candidate_directory(output_directory: Path, step: int) -> Path:
    """Return the directory of the checkpoint of `step` while it is a candidate."""
    return output_directory / SCRATCH_DIRECTORY / BEST_DIRECTORY / f"step-{step}"


def prune_candidates(
    output_directory: Path, history: MetricHistory, metric: str, resumable_steps: Iterable[int]
) -> None:
    """Remove the candidates that were not the best at any of `resumable_steps`."""
    selections = (select_best_step(history, metric, step) for step in resumable_steps)
    retained = [get_candidate_directory(output_directory, best.step) for best in selections if best]
    for directory in (output_directory / SCRATCH_DIRECTORY / BEST_DIRECTORY).glob("step-*"):
        if directory not in retained:
            remove_directory(directory)


def promote_candidate(output_directory: Path, step: int) -> Path:
    """Move the candidate of `step` to the output's `best` directory, and return that. It is idempotent."""
    best_directory = output_directory / BEST_DIRECTORY
    with translate_write_errors(best_directory):
        best_directory.mkdir(parents=True, exist_ok=True)
        for path in list_files(get_candidate_directory(output_directory, step)):
            path.rename(best_directory / path.name)
    return best_directory
