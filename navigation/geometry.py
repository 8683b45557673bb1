"""Geometry in Habitat's coordinates: metres, +Y up, facing -Z at yaw 0, yaw in radians counterclockwise."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

Point = tuple[float, float, float]
Pose = tuple[float, float, float, float]
"""(x, y, z, yaw)."""

FILE_TO_WORLD = np.array([[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]], dtype=float)
"""The transform from a scene file, which Habitat assumes to be Z-up, to world coordinates."""


def wrap_angle(angle: float) -> float:
    """Return `angle`, in radians, wrapped to [-pi, pi]."""
    return math.remainder(angle, math.tau)


def compute_bearing(start: Point, end: Point) -> float:
    """Return the yaw that faces `end` from `start`."""
    return math.atan2(start[0] - end[0], start[2] - end[2])


def translate_point(start: Point, yaw: float, distance: float) -> Point:
    """Return `start` moved horizontally by `distance` metres in the direction `yaw`."""
    return start[0] - distance * math.sin(yaw), start[1], start[2] - distance * math.cos(yaw)


def compute_path_length(path: Sequence[Point]) -> float:
    """Return the sum of the 3D distances between consecutive points of `path`."""
    return sum(itertools.starmap(math.dist, itertools.pairwise(path)), 0.0)


def remove_repeated_points(path: Sequence[Point]) -> list[Point]:
    """Return `path` with consecutive equal points merged."""
    return [point for point, _ in itertools.groupby(path)]
