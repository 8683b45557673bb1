"""Estimates a scene's up axis and units from its shape, since a file declares neither reliably.

Triangles are [n, 3 corners, xyz] in world coordinates. An ambiguous scene is accepted.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from navigation.simulators.floor import (
    MAX_CLIMB,
    FloorRaster,
    clip_to_heights,
    compute_area_normals,
    find_lowest_floor,
    is_upward,
)

WORLD_ROTATIONS = {
    "Y-up": [[1, 0, 0], [0, 0, -1], [0, 1, 0]],
    "Y-down": [[1, 0, 0], [0, 0, 1], [0, -1, 0]],
    "X-up": [[0, -1, 0], [1, 0, 0], [0, 0, 1]],
    "X-down": [[0, 1, 0], [-1, 0, 0], [0, 0, 1]],
    "Z-down": [[1, 0, 0], [0, -1, 0], [0, 0, -1]],
}
"""For each up direction of a file, the rotation that would make its triangles upright."""
MIN_STOREY_HEIGHT = 2.1
MAX_STOREY_HEIGHT = 3.5
AREA_RATIO = 1.4
"""Another up axis must give this many times the connected floor area."""
SINGLE_STOREY_AREA_RATIO = 2.0
"""`AREA_RATIO` for a scene of plausible height, since a corridor's wall is larger than its floor."""
MIN_FLOOR_AREA = 4.0
FURNITURE_HEIGHT = 0.6
"""Obstacles are counted up to this height, which a door's lintel reaches if the scene is upside down."""
LEVEL_COUNT = 3
"""Besides the lowest floor, which may be a cellar, this many of the largest levels are measured."""
MIN_EXTENT = 2.0
MAX_CEILING_HEIGHT = 20.0
HALL_HEIGHT = 6.0
MAX_FURNITURE_HEIGHT = 1.5
"""A ceiling above `HALL_HEIGHT` with furniture above this height means that the units are feet."""


class _FloorAreas(NamedTuple):
    """A floor's largest connected free area and its total obstructed area, in square metres."""

    connected: float = 0.0
    obstructed: float = 0.0


class _Heights(NamedTuple):
    """Typical heights above the lowest floor, in metres. Each is 0 if the scene has no such surface."""

    ceiling: float = 0.0
    furniture: float = 0.0


def find_layout_problem(triangles: np.ndarray) -> str | None:
    """Return why the scene of `triangles` is evidently not Z-up or not in metres, or None."""
    extents = np.ptp(triangles, axis=(0, 1))
    if extents.max() < MIN_EXTENT:
        return f"it is only {extents.max():.2g} m long. Its units must be metres."
    orientation = _find_other_orientation(triangles, extents)
    if orientation:
        return f"it is {orientation}, judging by its floors, and must be Z-up. Rotate it so that +Z is up."
    if not _has_floor(triangles):
        return "it has no floor. It must be Z-up."
    ceiling_height, furniture_height = _measure_heights(triangles)
    max_height = HALL_HEIGHT if furniture_height > MAX_FURNITURE_HEIGHT else MAX_CEILING_HEIGHT
    if ceiling_height > max_height:
        return (
            f"its rooms are about {ceiling_height:,.0f} m high. "
            "Its units must be metres, not centimetres, millimetres, inches or feet."
        )
    return None


def _find_other_orientation(triangles: np.ndarray, extents: np.ndarray) -> str | None:
    """Doors join a building's floors, but not its walls or ceilings, so the floor is the largest surface."""
    cell_size = max(0.1, extents.max() / 500)
    current = _measure_lowest_floor(triangles, cell_size)
    is_single_storey = extents[1] <= MAX_STOREY_HEIGHT
    floor_areas = {}
    for name, rotation in WORLD_ROTATIONS.items():
        width, height, depth = np.abs(rotation) @ extents
        is_sideways = name != "Z-down"
        if height < MIN_STOREY_HEIGHT or (is_sideways and is_single_storey and height >= extents[1]):
            continue
        area_ratio = SINGLE_STOREY_AREA_RATIO if is_sideways and is_single_storey else AREA_RATIO
        min_area = max(area_ratio * current.connected, MIN_FLOOR_AREA)
        if width * depth < min_area:
            continue
        rotated = triangles @ np.transpose(rotation)
        candidate = _measure_lowest_floor(rotated, cell_size)
        if candidate.connected < min_area:
            continue
        # A crowded hall's bare wall or ceiling is larger than its floor too.
        if is_sideways:
            max_height = max(_measure_heights(triangles).ceiling, MAX_STOREY_HEIGHT)
            is_plausible = _measure_heights(rotated).ceiling <= max_height
        else:
            is_plausible = candidate.obstructed > current.obstructed
        if is_plausible and candidate.connected > area_ratio * _measure_largest_level(triangles, cell_size):
            floor_areas[name] = candidate.connected
    return max(floor_areas, key=floor_areas.__getitem__, default=None)


def _has_floor(triangles: np.ndarray) -> bool:
    return bool(is_upward(compute_area_normals(triangles)).any())


def _measure_lowest_floor(triangles: np.ndarray, cell_size: float) -> _FloorAreas:
    if not _has_floor(triangles):
        return _FloorAreas()
    return _measure_floor(triangles, *find_lowest_floor(triangles), cell_size)


def _measure_largest_level(triangles: np.ndarray, cell_size: float) -> float:
    """Return the largest connected area on the levels that are not a roof."""
    normals = compute_area_normals(triangles)
    heights = triangles[..., 1].mean(axis=1)
    is_floor = is_upward(normals) & (heights < triangles[..., 1].max() - MIN_STOREY_HEIGHT)
    levels, level_indices = np.unique(heights[is_floor].round(1), return_inverse=True)
    largest = levels[np.bincount(level_indices, normals[is_floor, 1]).argsort()[-LEVEL_COUNT:]]
    floors = ((triangles[is_floor & (abs(heights - level) <= MAX_CLIMB)], level) for level in largest)
    return max((_measure_floor(triangles, *floor, cell_size).connected for floor in floors), default=0.0)


def _measure_floor(triangles: np.ndarray, ground: np.ndarray, floor: float, cell_size: float) -> _FloorAreas:
    raster = FloorRaster.from_polygons(ground, cell_size)
    is_ground = raster.rasterize_polygons(ground)
    is_obstacle = raster.rasterize_polygons(
        clip_to_heights(triangles, floor + MAX_CLIMB, floor + FURNITURE_HEIGHT)
    )
    labels, _ = ndimage.label(is_ground & ~is_obstacle)
    connected_count = np.bincount(labels[labels > 0], minlength=1).max()
    return _FloorAreas(connected_count * cell_size**2, (is_ground & is_obstacle).sum() * cell_size**2)


def _measure_heights(triangles: np.ndarray) -> _Heights:
    if not _has_floor(triangles):
        return _Heights()
    ground, floor = find_lowest_floor(triangles)
    normals = compute_area_normals(triangles)
    areas = np.linalg.norm(normals, axis=1)
    heights = triangles[..., 1].mean(axis=1) - floor
    is_top = is_upward(normals) & (heights > MAX_CLIMB)
    is_underside = is_upward(-normals) & (heights > MAX_CLIMB)
    is_wall = ~is_top & ~is_underside & (heights > MAX_CLIMB)
    floor_area = compute_area_normals(ground)[:, 1].sum()
    ceiling_height = _find_covering_height(heights[is_underside], areas[is_underside], floor_area / 2)
    if not ceiling_height and areas[is_wall].any():  # It has no ceiling.
        ceiling_height = 2 * float(np.average(heights[is_wall], weights=areas[is_wall]))
    is_furniture = is_top & (heights < 0.8 * ceiling_height)
    median_area = areas[is_furniture].sum() / 2
    furniture_height = _find_covering_height(heights[is_furniture], areas[is_furniture], median_area)
    return _Heights(ceiling_height, furniture_height)


def _find_covering_height(heights: np.ndarray, areas: np.ndarray, total_area: float) -> float:
    """Return the lowest height at which the cumulative `areas` reach `total_area`, or 0 if none does."""
    order = heights.argsort()
    index = np.searchsorted(areas[order].cumsum(), total_area)
    return float(heights[order[index]]) if index < len(order) else 0.0
