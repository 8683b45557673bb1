"""A scene's lowest floor, and rasters of its obstacles. Triangles are [n, 3 corners, xyz]."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

from navigation.geometry import Point
from navigation.simulators.child import BackendError

MAX_CLIMB = 0.2
"""Height in metres of the highest obstacle that the agent steps over, as in Habitat."""
MAX_CELL_COUNT = 16_000_000
"""This allows a floor of 200 x 200 m in cells of 5 cm, whose graph takes several gigabytes."""


@dataclass(frozen=True, eq=False)
class FloorRaster:
    """A grid of square cells in the XZ plane, each `cell_size` metres wide."""

    origin: np.ndarray
    """The (x, z) coordinates of the grid's lowest corner."""
    shape: tuple[int, int]
    cell_size: float

    @classmethod
    def from_polygons(cls, polygons: np.ndarray, cell_size: float) -> Self:
        """Return a raster that covers `polygons` [n, corners, xyz], with a border of three cells.

        Raises `BackendError` if it would have more than `MAX_CELL_COUNT` cells.
        """
        origin = polygons[..., ::2].min(axis=(0, 1)) - 3 * cell_size
        width, depth = polygons[..., ::2].max(axis=(0, 1)) - origin
        shape = int(width / cell_size) + 4, int(depth / cell_size) + 4
        if shape[0] * shape[1] > MAX_CELL_COUNT:
            raise BackendError(
                f"its floor spans {width:,.0f} x {depth:,.0f} m, and the limit is "
                f"{MAX_CELL_COUNT * cell_size**2:,.0f} square metres. Check that its units are metres."
            )
        return cls(origin, shape, cell_size)

    def rasterize_polygons(self, polygons: np.ndarray) -> np.ndarray:
        """Return a boolean mask of `shape`: the cells that `polygons` [n, corners, xyz] cover from above."""
        image = Image.new("1", self.shape)
        canvas = ImageDraw.Draw(image)
        corners = np.floor((polygons[..., ::2] - self.origin) / self.cell_size).astype(np.int32)
        rows = np.ascontiguousarray(corners.reshape(-1, 2 * polygons.shape[1]))
        # Rows are compared as bytes, which is several times faster than `axis=0`.
        _, unique_indices = np.unique(rows.view(f"V{rows.shape[1] * rows.itemsize}"), return_index=True)
        for polygon in rows[unique_indices].tolist():
            canvas.polygon(polygon, fill=1)
            canvas.line(polygon + polygon[:2], fill=1)  # A wall has no area when seen from above.
        return np.array(image).T

    def get_cell(self, point: Point) -> tuple[int, int]:
        """Return the index of the cell under `point`, clamped to the raster."""
        x, z = ((point[::2] - self.origin) / self.cell_size).clip(0, np.subtract(self.shape, 1))
        return int(x), int(z)


def compute_area_normals(triangles: np.ndarray) -> np.ndarray:
    """Return each triangle's normal [n, xyz], whose length is the triangle's area."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def is_upward(normals: np.ndarray) -> np.ndarray:
    """Return whether each of `normals` [n, xyz] is within about 45 degrees of +Y, as a mask [n]."""
    return normals[:, 1] > 0.7 * np.linalg.norm(normals, axis=1)


def find_lowest_floor(triangles: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the upward triangles and the height of the lowest level with over a quarter of the largest area.

    Raises `BackendError` if none of `triangles` faces up.
    """
    normals = compute_area_normals(triangles)
    is_upward_face = is_upward(normals)
    if not is_upward_face.any():
        raise BackendError("there is no navigable floor. A .glb scene must be Z-up and in metres.")
    faces = triangles[is_upward_face]
    heights = faces[..., 1].mean(axis=1)
    levels, level_indices = np.unique(heights.round(2), return_inverse=True)
    areas = np.bincount(level_indices, weights=normals[is_upward_face, 1])
    floor_height = float(levels[np.argmax(areas > areas.max() / 4)])
    return faces[
        abs(heights - floor_height) <= MAX_CLIMB
    ], floor_height + 0.0  # Adding 0.0 converts -0.0 to 0.0.


def clip_to_heights(triangles: np.ndarray, min_height: float, max_height: float) -> np.ndarray:
    """Clip `triangles` to a height range, and drop those that are outside it.

    Returns hexagons [m, 6, xyz], whose corners may coincide.
    """
    heights = triangles[..., 1]
    starts = triangles[(heights.max(axis=1) > min_height) & (heights.min(axis=1) < max_height)]
    ends = np.roll(starts, -1, axis=1)
    rise = ends[..., 1:2] - starts[..., 1:2]
    is_horizontal = abs(rise) < 1e-9
    crossings = (np.array([min_height, max_height]) - starts[..., 1:2]) / np.where(is_horizontal, 1e-9, rise)
    # The fractions of each edge's length at which it enters and leaves the height range.
    fractions = np.sort(crossings, axis=-1).clip(0, 1)
    corners = (starts[:, :, None] + fractions[..., None] * (ends - starts)[:, :, None]).reshape(-1, 6, 3)
    # An edge that is entirely outside the height range repeats the previous corner.
    is_inside = np.repeat(fractions[..., 1] > fractions[..., 0], 2, axis=1)
    source_indices = np.maximum.accumulate(np.where(is_inside, np.arange(6), -1), axis=1)
    source_indices = np.where(source_indices < 0, source_indices[:, -1:], source_indices)
    return np.take_along_axis(corners, source_indices[..., None], axis=1)
