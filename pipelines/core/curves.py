"""A training output's `curves.jsonl`: one JSON object for each logged step, with `step` and the metrics."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from infra.storage.files import translate_read_errors, write_bytes
from pipelines.config.stages.train import BEST_DIRECTORY, EXPORTS_DIRECTORY
from prospect.errors import CorruptFileError

CURVES_FILE = "curves.jsonl"
VALIDATION_PREFIX = "validation/"
"""The prefix of the names of validation metrics."""

MetricHistory = dict[int, dict[str, float]]
"""The metrics by name, for each logged step."""


def read_curves(checkpoint_directory: Path) -> dict[str, list[tuple[int, float]]]:
    """Return the (step, value) points by metric name of the training that wrote `checkpoint_directory`.

    That may be a training output, its best checkpoint or an export. The result is empty if none are stored.
    """
    output_directory = checkpoint_directory
    if checkpoint_directory.name == BEST_DIRECTORY:
        output_directory = checkpoint_directory.parent
    elif checkpoint_directory.parent.name == EXPORTS_DIRECTORY:
        output_directory = checkpoint_directory.parent.parent
    curves = defaultdict(list)
    for step, metrics in read_history(output_directory).items():
        for name, value in metrics.items():
            curves[name].append((step, value))
    return dict(curves)


def read_history(output_directory: Path) -> MetricHistory:
    """Return the metrics stored in `output_directory`. Raises `CorruptFileError` if they do not parse."""
    path = output_directory / CURVES_FILE
    if not path.is_file():
        return {}
    with translate_read_errors(path):
        lines = path.read_bytes().splitlines()
    history = {}
    try:
        for record in map(json.loads, lines):
            step = int(record.pop("step"))
            history[step] = drop_non_finite(record)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CorruptFileError(path, "a line is not a JSON object with `step` and numbers") from None
    return history


def write_history(output_directory: Path, history: MetricHistory) -> None:
    """Replace the metrics stored in `output_directory` atomically. All values must be finite."""
    lines = (json.dumps({"step": step, **history[step]}, allow_nan=False) + "\n" for step in sorted(history))
    write_bytes(output_directory / CURVES_FILE, "".join(lines).encode())


def drop_non_finite(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Return `metrics` without the values that are None, infinite or NaN."""
    return {name: value for name, value in metrics.items() if value is not None and math.isfinite(value)}
