"""The VLN-CE metrics, as habitat-lab and VLN-CE define them."""

import itertools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from navigation.geometry import Point, compute_path_length, remove_repeated_points
from prospect.actions import Action


class Metrics(TypedDict):
    """One episode's metrics. `ne` is None if the goal is unreachable; `ndtw` and `sdtw` are None without a
    reference path.

    They are navigation error in metres, success, success weighted by path length, oracle success, normalised
    dynamic time warping, and success weighted by it.
    """

    ne: float | None
    sr: float
    spl: float
    osr: float
    ndtw: float | None
    sdtw: float | None


def compute_episode_metrics(
    positions: Sequence[Point],
    distances: Sequence[float],
    stopped: bool,
    reference: Sequence[Point],
    success_distance: float,
) -> Metrics:
    """Return the metrics of one episode.

    `positions` includes the start, and `distances` has each one's geodesic distance to the goal. `stopped` is
    whether the agent chose STOP. `reference` is the ground-truth path for nDTW, and may be empty.
    `success_distance` is in metres.
    """
    success = float(stopped and distances[-1] < success_distance)
    shortest_length = distances[0]
    path_length = compute_path_length(positions)
    if path_length > shortest_length:
        efficiency = shortest_length / path_length
    else:
        efficiency = float(math.isfinite(shortest_length))
    ndtw = compute_ndtw(positions, reference, success_distance) if reference else None
    return Metrics(
        ne=distances[-1] if math.isfinite(distances[-1]) else None,
        sr=success,
        spl=success * efficiency,
        osr=float(min(distances) < success_distance),
        ndtw=ndtw,
        sdtw=None if ndtw is None else success * ndtw,
    )


def compute_ndtw(positions: Sequence[Point], reference: Sequence[Point], success_distance: float) -> float:
    """Return the exact normalised dynamic time warping score of `positions` against `reference`."""
    path = np.array(remove_repeated_points(positions))
    costs = np.linalg.norm(path[:, None] - np.array(reference), axis=-1)
    current_row = [0.0] + [math.inf] * len(reference)
    for cost_row in costs.tolist():
        previous_row = current_row
        current_row = [math.inf]
        for column, cost in enumerate(cost_row):
            current_row.append(
                cost + min(previous_row[column], previous_row[column + 1], current_row[column])
            )
    return math.exp(-current_row[-1] / (success_distance * len(reference)))


def count_collisions(positions: Sequence[Point], actions: Sequence[Action], step: float) -> int:
    """Return the number of FORWARD `actions` that moved less than `step` metres, as Habitat counts them.

    `positions` has the start, then the position after each action.
    """
    transitions = zip(actions, itertools.pairwise(positions), strict=True)
    displacements = [math.dist(*segment) for action, segment in transitions if action == Action.FORWARD]
    return sum(displacement**2 + 1e-5 < step**2 for displacement in displacements)


def average_metrics(episodes: Iterable[Mapping[str, Any]]) -> dict[str, float | None]:
    """Return each metric's unweighted mean over the `episodes` in which it is not None."""
    episodes = list(episodes)
    means: dict[str, float | None] = {}
    for name in Metrics.__annotations__:
        values = [episode[name] for episode in episodes if episode[name] is not None]
        means[name] = statistics.fmean(values) if values else None
    return means
