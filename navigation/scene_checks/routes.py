"""Finds the episodes that leave the one level that the built-in simulator navigates."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from scipy import ndimage

from navigation.episodes import Episode
from navigation.geometry import Point
from navigation.simulators.floor import FloorRaster, clip_to_heights, compute_area_normals, is_upward
from navigation.simulators.grid import CELL_SIZE, MAX_SNAP_DISTANCE, NavigationGrid
from prospect.embodiment import Embodiment

WALL_HEIGHTS = (1.4, 1.6)
"""Geometry between these heights above the floor, in metres, is a wall. Lower geometry may be a step."""


def find_route_problem(
    triangles: np.ndarray, episodes: Iterable[Episode], embodiment: Embodiment
) -> str | None:
    """Describe the first of `episodes` that cannot be simulated and count the others, or return None.

    `triangles` is the scene, as [n, 3 corners, xyz]. A goal that is enclosed by walls is accepted: it is
    unreachable in any simulator, and is scored as such.
    """
    grid = NavigationGrid.from_triangles(triangles, embodiment.height, embodiment.radius)
    find_region = functools.cache(grid.find_region)
    walls = _WallMap(triangles, grid.floor)
    problems = []
    for episode in episodes:
        problem = _find_episode_problem(episode, grid.floor, find_region, walls)
        if problem:
            problems.append(f"episode {episode.id} {problem}")
    if not problems:
        return None
    noun = "episodes" if len(problems) > 1 else "episode"
    return f"{problems[0]} ({len(problems):,} such {noun} in this scene)."


class _WallMap:
    """The regions that only walls separate. They are computed when they are first needed."""

    def __init__(self, triangles: np.ndarray, floor: float) -> None:
        self._triangles = triangles
        self._floor = floor

    def are_connected(self, start: Point, end: Point) -> bool:
        raster, labels = self._regions
        return bool(0 < labels[raster.get_cell(start)] == labels[raster.get_cell(end)])

    @functools.cached_property
    def _regions(self) -> tuple[FloorRaster, np.ndarray]:
        low, high = (self._floor + height for height in WALL_HEIGHTS)
        is_low = self._triangles[..., 1].min(axis=1) < low
        ground = self._triangles[is_upward(compute_area_normals(self._triangles)) & is_low]
        raster = FloorRaster.from_polygons(ground, CELL_SIZE)
        walls = clip_to_heights(self._triangles, low, high)
        is_open = raster.rasterize_polygons(ground) & ~raster.rasterize_polygons(walls)
        return raster, ndimage.label(is_open)[0]


def _find_episode_problem(
    episode: Episode, floor: float, find_region: Callable[[Point], int], walls: _WallMap
) -> str | None:
    start = episode.start[:3]
    targets = (*episode.reference_path, *episode.goals)
    height = max((point[1] for point in (start, *targets)), key=lambda y: abs(y - floor))
    if abs(height - floor) > MAX_SNAP_DISTANCE:
        return f"reaches y = {height:.2f} m, on another floor or stairs: the floor is at y = {floor:.2f} m"
    region = find_region(start)
    if not region:
        return (
            f"starts at {_format_point(start)}, over {MAX_SNAP_DISTANCE:g} m from any navigable position. "
            "Check the scene's units and up axis"
        )
    for target in targets:
        if find_region(target) != region and walls.are_connected(start, target):
            return f"reaches {_format_point(target)} only over steps, a ramp or a low obstacle"
    return None


def _format_point(point: Point) -> str:
    return "({:.2f}, {:.2f}, {:.2f})".format(*point)
