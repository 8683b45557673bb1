"""The navigable area of a scene's lowest floor for a cylindrical agent, and shortest paths in it."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from navigation.geometry import Point
from navigation.simulators.child import BackendError
from navigation.simulators.floor import MAX_CLIMB, FloorRaster, clip_to_heights, find_lowest_floor

CELL_SIZE = 0.05
MAX_SNAP_DISTANCE = 0.5
"""Largest distance in metres by which `snap_point` moves a point to make it navigable."""
NEIGHBOUR_OFFSETS = [(0, 1), (1, 0), (1, 1), (1, -1), (1, 2), (1, -2), (2, 1), (2, -1)]
"""Offsets of 16 directions, with their opposites. None skips an obstacle, at least 3 cells wide."""


class NavigationGrid:
    """The navigable cells of one floor at height `floor`. Each is a node of a graph."""

    def __init__(self, raster: FloorRaster, is_navigable: np.ndarray, floor: float) -> None:
        self.floor = floor
        self._origin = raster.origin
        self._shape = raster.shape
        self._is_navigable = is_navigable
        self._cells = np.argwhere(is_navigable)
        self._centres = self._origin + (self._cells + 0.5) * CELL_SIZE
        self._node_indices = np.full(self._shape, -1)
        self._node_indices[is_navigable] = np.arange(len(self._cells))
        self._get_successors = functools.lru_cache(256)(self._compute_successors)

    @classmethod
    def from_triangles(cls, triangles: np.ndarray, height: float, radius: float) -> Self:
        """Build the grid of a scene's `triangles` [n, 3 corners, xyz] for an agent's `height` and `radius`.

        Raises `BackendError` if no cell is navigable.
        """
        ground, floor = find_lowest_floor(triangles)
        raster = FloorRaster.from_polygons(ground, CELL_SIZE)
        obstacles = clip_to_heights(triangles, floor + MAX_CLIMB, floor + height)
        is_open = raster.rasterize_polygons(ground) & ~raster.rasterize_polygons(obstacles)
        clearances = ndimage.distance_transform_edt(is_open) * CELL_SIZE
        is_navigable = clearances > max(radius, CELL_SIZE) + 1e-6
        if not is_navigable.any():
            raise BackendError("the agent fits nowhere on the floor. It must be Z-up, and its units metres.")
        return cls(raster, is_navigable, floor)

    def snap_point(self, point: Point) -> Point | None:
        """Return the navigable point nearest to `point`, or None if none is within `MAX_SNAP_DISTANCE`."""
        if abs(point[1] - self.floor) > MAX_SNAP_DISTANCE:
            return None
        if self._get_node(point) >= 0:
            return point[0], self.floor, point[2]
        distances = np.linalg.norm(self._centres - point[::2], axis=1)
        return self._get_node_position(distances.argmin()) if distances.min() < MAX_SNAP_DISTANCE else None

    def find_region(self, point: Point) -> int:
        """Return the label of `point`'s connected component, or 0 if `point` cannot be snapped."""
        snapped = self.snap_point(point)
        return 0 if snapped is None else self._regions.item(self._get_node(snapped))

    def is_segment_clear(self, start: Point, end: Point) -> bool:
        """Return whether the straight line from `start` to `end` is entirely navigable."""
        return bool(self._sample_segment(start, end).all())

    def step(self, start: Point, target: Point, sliding: bool) -> Point:
        """Return where a straight move from `start` to `target` ends.

        At an obstacle the agent slides along it if `sliding` is true, and otherwise stops.
        """
        origin = self.snap_point(start)
        if origin is None:
            return start
        target = target[0], self.floor, target[2]
        is_navigable = self._sample_segment(origin, target)
        if is_navigable.all():
            return target
        if sliding:
            return self._slide_along_obstacle(origin, target)
        fraction = max(int(is_navigable.argmin()) - 1, 0) / (len(is_navigable) - 1)
        x = origin[0] + fraction * (target[0] - origin[0])
        z = origin[2] + fraction * (target[2] - origin[2])
        return x, self.floor, z

    def find_route(self, start: Point, end: Point) -> Iterator[Point]:
        """Yield the corners of a shortest path, including `start` and `end`, or nothing if there is none."""
        corner = self.snap_point(start)
        goal = self.snap_point(end)
        if corner is None or goal is None:
            return
        nodes = [] if self.is_segment_clear(corner, goal) else self._find_node_path(corner, goal)
        if nodes is None:
            return
        yield corner
        while nodes and not self.is_segment_clear(corner, goal):
            index = self._find_last_visible_index(corner, nodes)
            corner = self._get_node_position(nodes[index])
            nodes = nodes[index + 1 :]
            yield corner
        yield goal

    def find_next_corner(self, start: Point, end: Point) -> Point | None:
        """Return the first corner after `start` on a shortest path to `end`, or None if there is none."""
        return next(itertools.islice(self.find_route(start, end), 1, None), None)

    def sample_points(self, count: int, rng: np.random.Generator) -> list[Point]:
        """Return the centres of `count` navigable cells, drawn with replacement from `rng`."""
        return [self._get_node_position(node) for node in rng.integers(len(self._cells), size=count)]

    def _find_last_visible_index(self, origin: Point, nodes: list[int]) -> int:
        """Bisect for the last of `nodes` that a straight line from `origin` reaches, to shorten a path."""
        low = 0
        high = len(nodes)
        while high - low > 1:
            middle = (low + high) // 2
            if self.is_segment_clear(origin, self._get_node_position(nodes[middle])):
                low = middle
            else:
                high = middle
        return low

    def _slide_along_obstacle(self, origin: Point, target: Point) -> Point:
        """Return the point nearest to the blocked `target` that a straight line from `origin` reaches."""
        cell_radius = math.ceil(math.dist(origin, target) / CELL_SIZE)
        x, z = self._cells[self._get_node(origin)]
        nodes = self._node_indices[
            max(x - cell_radius, 0) : x + cell_radius + 1, max(z - cell_radius, 0) : z + cell_radius + 1
        ]
        nodes = nodes[nodes >= 0]
        distances = np.linalg.norm(self._centres[nodes] - target[::2], axis=1)
        for candidate in map(self._get_node_position, nodes[distances.argsort(kind="stable")]):
            if math.dist(candidate, target) >= math.dist(origin, target):
                break
            if math.dist(origin, candidate) <= math.dist(origin, target) and self.is_segment_clear(
                origin, candidate
            ):
                return candidate
        return origin

    def _find_node_path(self, start: Point, end: Point) -> list[int] | None:
        """Return the nodes after `start` on a shortest path to `end`, or None if there is none."""
        node = self._get_node(start)
        goal = self._get_node(end)
        nodes = []
        successors = self._get_successors(goal)
        while node != goal:
            node = successors.item(node)
            if node < 0:
                return None
            nodes.append(node)
        return nodes

    def _compute_successors(self, goal: int) -> np.ndarray:
        """Return each node's next node on a shortest path to `goal`. It is negative if there is none."""
        return csgraph.dijkstra(self._graph, indices=goal, return_predecessors=True)[1]

    @functools.cached_property
    def _regions(self) -> np.ndarray:
        return 1 + csgraph.connected_components(self._graph, connection="strong")[1]

    @functools.cached_property
    def _graph(self) -> sparse.csr_array:
        offsets = np.concatenate([NEIGHBOUR_OFFSETS, np.negative(NEIGHBOUR_OFFSETS)])
        x, z = (self._cells[:, None] + offsets).transpose(2, 0, 1)
        neighbours = self._node_indices[x, z]
        is_linked = neighbours >= 0
        lengths = np.broadcast_to(np.linalg.norm(offsets, axis=1), is_linked.shape)
        row_offsets = np.concatenate([[0], is_linked.sum(axis=1).cumsum()])
        return sparse.csr_array(
            (lengths[is_linked], neighbours[is_linked].astype("i4"), row_offsets.astype("i4"))
        )

    def _sample_segment(self, start: Point, end: Point) -> np.ndarray:
        """Return whether each point of a segment is navigable, at intervals of half a cell."""
        x, z = self._to_cell_coordinates(start)
        end_x, end_z = self._to_cell_coordinates(end)
        fractions = _get_fractions(int(2 * math.hypot(end_x - x, end_z - z)) + 2)
        x_indices = (x + (end_x - x) * fractions).astype(int)
        z_indices = (z + (end_z - z) * fractions).astype(int)
        # Clipping is safe, because border cells are never navigable.
        return self._is_navigable.take(x_indices * self._shape[1] + z_indices, mode="clip")

    def _to_cell_coordinates(self, point: Point) -> tuple[float, float]:
        return (point[0] - self._origin.item(0)) / CELL_SIZE, (point[2] - self._origin.item(1)) / CELL_SIZE

    def _get_node(self, point: Point) -> int:
        """Return the node under `point`, or -1 if that cell is not navigable."""
        x, z = self._to_cell_coordinates(point)
        return (
            self._node_indices.item(int(x), int(z))
            if 0 <= x < self._shape[0] and 0 <= z < self._shape[1]
            else -1
        )

    def _get_node_position(self, node: int | np.integer) -> Point:
        return self._centres.item(node, 0), self.floor, self._centres.item(node, 1)


@functools.cache
def _get_fractions(count: int) -> np.ndarray:
    return np.linspace(0, 1, count)
