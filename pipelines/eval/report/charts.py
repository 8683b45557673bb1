"""Groups a training's curves into the charts that the page draws."""

from typing import Any

import numpy as np

from pipelines.core.curves import VALIDATION_PREFIX, read_curves
from pipelines.core.outputs import Output
from pipelines.eval.report.definitions import METRIC_DEFINITIONS

MAX_POINT_COUNT = 400
"""A longer curve is averaged over this many intervals."""
LOSS_TITLES = {
    "loss": "Loss",
    "loss_nav": "Navigation loss",
    "prediction_error_2d": "2D predictor's error",
    "prediction_error_3d": "3D predictor's error",
    "loss_2d": "2D prediction loss",
    "loss_3d": "3D prediction loss",
}


def build_charts(training: Output) -> list[dict[str, Any]]:
    """Return one chart per quantity, with a series for its training and validation values and baselines.

    Losses and navigation metrics come first, and are marked `primary`.
    """
    charts: dict[str, dict[str, Any]] = {}
    for name, points in read_curves(training.directory).items():
        quantity = name.removeprefix(VALIDATION_PREFIX).replace("copy_error_", "prediction_error_")
        chart = charts.setdefault(quantity, _describe_quantity(quantity) | {"series": []})
        metric = METRIC_DEFINITIONS.get(quantity)
        scale = 100 if metric and not metric.is_distance else 1
        chart["series"].append(
            {
                "split": "validation" if name.startswith(VALIDATION_PREFIX) else "training",
                "isBaseline": "copy_error_" in name,
                "points": [
                    [step, float(f"{scale * value:.5g}")] for step, value in _downsample_points(points)
                ],
            }
        )
    order = [
        *LOSS_TITLES,
        *(name for name in charts if name.startswith("loss")),
        *METRIC_DEFINITIONS,
        *charts,
    ]
    return [charts[name] for name in dict.fromkeys(order) if name in charts]


def _describe_quantity(name: str) -> dict[str, Any]:
    metric = METRIC_DEFINITIONS.get(name)
    if metric:
        return {"title": f"{metric.title} ({'m ↓' if metric.is_distance else '% ↑'})", "primary": True}
    if name in LOSS_TITLES or name.startswith("loss"):
        return {"title": f"{LOSS_TITLES.get(name, name)} ↓", "primary": True}
    if name == "reward":
        return {"title": "Reward ↑", "primary": True}
    return {"title": name, "primary": False}


def _downsample_points(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    if len(points) <= MAX_POINT_COUNT:
        return points
    intervals = np.array_split(np.array(points), MAX_POINT_COUNT)
    return [(int(interval[-1, 0]), float(interval[:, 1].mean())) for interval in intervals]
