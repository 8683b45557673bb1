"""The view of a stored trajectory from which a loss computes its labels."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

OPTIONAL_COLUMNS = "poses", "goal_distances"
"""The columns that a row may lack. Imported trajectories have neither."""


class MissingFieldError(LookupError):
    """A trajectory was stored without the column that is this error's argument."""


class Trajectory:
    """One row of a trajectory table.

    Each array has a row for each frame: one before each of the `turn_count` turns, and one after the last.
    Reading an array that was not stored raises `MissingFieldError`, which masks the trajectory's labels.
    """

    def __init__(self, row: Mapping[str, Any]) -> None:
        self._row = row
        self.instruction: str = row["instruction"]
        self.executed: list[list[int]] = row["executed"]
        """The action codes that were executed at each turn."""
        self.expert: list[list[int]] = row["expert"]
        """The expert's action codes at each turn."""
        self.turn_count = len(self.executed)

    @property
    def poses(self) -> np.ndarray:
        """The position (x, y, z) in metres, with y up, and the heading in radians, [turn_count + 1, 4]."""
        pose_indices = itertools.accumulate(map(len, self.executed), initial=0)
        return self._read_column("poses")[list(pose_indices)]

    @property
    def goal_distances(self) -> np.ndarray:
        """The geodesic distance to the goal in metres, [turn_count + 1]. It is infinite without a route."""
        return self._read_column("goal_distances")

    @property
    def progress(self) -> np.ndarray:
        """The fraction of the initial distance to the goal that has been covered, [turn_count + 1].

        It is 0 at the start, 1 at the goal, and negative farther from the goal than the start.
        """
        distances = self.goal_distances
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(np.isfinite(distances[0]), 1 - distances / distances[0], np.nan)

    def _read_column(self, name: str) -> np.ndarray:
        if not self._row.get(name):
            raise MissingFieldError(name)
        return np.array(self._row[name], np.float64)
