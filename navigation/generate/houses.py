"""A seeded house: furnished rooms in a row, each joined to the next by a door.

As in Habitat's semantic annotations, each room is called a region.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import trimesh
from PIL import Image

from navigation.generate.furniture import (
    CLUTTER,
    COLOURS,
    LANDMARKS,
    MAX_FURNITURE_DEPTH,
    WOOD_COLOUR,
    Colour,
    FurnitureBox,
)
from navigation.geometry import FILE_TO_WORLD, Point

CEILING_HEIGHT = 2.5
WALL_THICKNESS = 0.1
DOOR_WIDTH = 1.2
DOOR_HEIGHT = 2.05
DOOR_FRAME_WIDTH = 0.12
SLOT_WIDTH = 1.25
"""Length of wall, in metres, that one piece of furniture occupies."""


@dataclass(frozen=True)
class Landmark:
    """A uniquely coloured piece of furniture, with a `name` such as `red fridge`."""

    name: str
    region_index: int
    approach: Point
    """The navigable point in front of it."""


class House:
    """The geometry and landmarks of one house. Build it with `from_seed`."""

    depth: float
    edges: list[float]
    """Region `i` is between x = `edges[i]` and x = `edges[i + 1]`."""
    doors: list[Point]
    """The centre of each doorway, on the floor."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._boxes: list[tuple[Point, Point, np.ndarray]] = []
        self.landmarks: list[Landmark] = []

    @classmethod
    def from_seed(cls, seed: int, region_count: int = 2) -> Self:
        """Return the house of `region_count` rooms that `seed` determines."""
        house = cls(random.Random(seed))
        house._build_regions(region_count)
        return house

    def sample_start(self, rng: random.Random) -> tuple[int, Point]:
        """Return a random region's index, and a point in that region that is clear of the furniture."""
        region_index = rng.randrange(len(self.edges) - 1)
        margin = MAX_FURNITURE_DEPTH + 0.35
        x = rng.uniform(self.edges[region_index] + margin, self.edges[region_index + 1] - margin)
        return region_index, (x, 0.0, rng.uniform(margin, self.depth - margin))

    def export_glb(self) -> bytes:
        """Return a `.glb` file of one mesh. Shading is baked into its texture, since rendering is unlit."""
        cube = trimesh.creation.box(bounds=[(0, 0, 0), (1, 1, 1)])
        shading = 0.9 + 0.1 * cube.face_normals[:, 1] - 0.08 * abs(cube.face_normals[:, 0])
        min_corners, max_corners, box_colours = (
            np.array(column)[:, None] for column in zip(*self._boxes, strict=True)
        )
        faces = (min_corners + cube.triangles.reshape(-1, 3) * (max_corners - min_corners)).reshape(-1, 3, 3)
        is_indoors = faces[..., 1].min(axis=1) <= CEILING_HEIGHT  # Habitat would treat a roof as a floor.
        colours = (box_colours * shading[:, None]).reshape(-1, 3).round().astype(np.uint8)
        palette, palette_indices = np.unique(colours[is_indoors], axis=0, return_inverse=True)
        texture_u = np.repeat((palette_indices + 0.5) / len(palette), 3)
        visual = trimesh.visual.TextureVisuals(
            uv=np.column_stack([texture_u, np.full_like(texture_u, 0.5)]),
            material=trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(palette[None])),
        )
        vertices = faces[is_indoors].reshape(-1, 3)
        vertex_indices = np.arange(len(vertices)).reshape(-1, 3)
        mesh = trimesh.Trimesh(vertices, vertex_indices, visual=visual, process=False)
        return mesh.apply_transform(FILE_TO_WORLD.T).export(file_type="glb")

    def _build_regions(self, region_count: int) -> None:
        self.depth = self._rng.uniform(4.0, 5.0)
        widths = [self._rng.uniform(4.0, 5.0) for _ in range(region_count)]
        self.edges = [0.0, *itertools.accumulate(widths)]
        self.doors = [(x, 0.0, self._rng.uniform(1.5, self.depth - 1.5)) for x in self.edges[1:-1]]
        self._build_walls_and_floors()
        colours = self._rng.sample(list(COLOURS), min(3 * region_count, len(COLOURS)))
        for region_index in range(region_count):
            self._add_furniture(region_index, colours[region_index::region_count])

    def _add_box(self, corner: Point, opposite: Point, colour: Colour, brightness: float = 1.0) -> None:
        (x, far_x), (y, far_y), (z, far_z) = map(sorted, zip(corner, opposite, strict=True))
        self._boxes.append(((x, y, z), (far_x, far_y, far_z), brightness * np.array(colour)))

    def _sample_grey(self, grey: int) -> Colour:
        grey += self._rng.randint(-10, 10)
        red, green, blue = (grey + self._rng.randint(-4, 4) for _ in range(3))
        return red, green, blue

    def _build_walls_and_floors(self) -> None:
        width = self.edges[-1]
        depth = self.depth
        half_thickness = WALL_THICKNESS / 2
        self._add_box(
            (0, CEILING_HEIGHT, 0), (width, CEILING_HEIGHT + WALL_THICKNESS, depth), (240, 240, 240)
        )
        for left, right in itertools.pairwise(self.edges):
            wall_colour = self._sample_grey(185)
            self._add_box((left, -WALL_THICKNESS, 0), (right, 0, depth), self._sample_grey(105))
            self._add_box((left, 0, -WALL_THICKNESS), (right, CEILING_HEIGHT, 0), wall_colour)
            self._add_box((left, 0, depth), (right, CEILING_HEIGHT, depth + WALL_THICKNESS), wall_colour)
        wall_colour = self._sample_grey(185)
        self._add_box((-WALL_THICKNESS, 0, 0), (0, CEILING_HEIGHT, depth), wall_colour)
        self._add_box((width, 0, 0), (width + WALL_THICKNESS, CEILING_HEIGHT, depth), wall_colour)
        for x, _, z in self.doors:
            top = DOOR_HEIGHT + DOOR_FRAME_WIDTH
            self._add_box(
                (x - half_thickness, top, 0), (x + half_thickness, CEILING_HEIGHT, depth), wall_colour
            )
            for side, end in ((-1, 0.0), (1, depth)):
                jamb = z + side * DOOR_WIDTH / 2
                casing = z + side * (DOOR_WIDTH / 2 + DOOR_FRAME_WIDTH)
                self._add_box((x - half_thickness, 0, casing), (x + half_thickness, top, end), wall_colour)
                self._add_box(
                    (x - WALL_THICKNESS, 0, jamb), (x + WALL_THICKNESS, DOOR_HEIGHT, casing), (255, 255, 255)
                )
                self._add_box(
                    (x - WALL_THICKNESS, DOOR_HEIGHT, z), (x + WALL_THICKNESS, top, casing), (255, 255, 255)
                )

    def _add_furniture(self, region_index: int, colours: list[str]) -> None:
        slots = list(self._sample_furniture_slots(region_index))
        self._rng.shuffle(slots)
        for colour in colours:
            kind = self._rng.choice(list(LANDMARKS))
            anchor, normal = slots.pop()
            self._add_furniture_piece(LANDMARKS[kind], COLOURS[colour], anchor, normal)
            x, _, z = (anchor + (MAX_FURNITURE_DEPTH + 0.5) * normal).tolist()
            self.landmarks.append(Landmark(f"{colour} {kind}", region_index, (x, 0.0, z)))
        for anchor, normal in slots[:2]:
            self._add_furniture_piece(self._rng.choice(CLUTTER), WOOD_COLOUR, anchor, normal)

    def _sample_furniture_slots(self, region_index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the anchor and the wall normal of each furniture position along the walls without a door."""
        left, right = self.edges[region_index : region_index + 2]
        walls: list[tuple[Point, Point, Point]] = [((left, 0, 0), (right, 0, 0), (0, 0, 1))]
        walls += [((left, 0, self.depth), (right, 0, self.depth), (0, 0, -1))]
        if region_index == 0:
            walls += [((left, 0, 0), (left, 0, self.depth), (1, 0, 0))]
        if region_index == len(self.doors):
            walls += [((right, 0, 0), (right, 0, self.depth), (-1, 0, 0))]
        for start, end, normal in map(np.array, walls):
            wall_length = float(np.linalg.norm(end - start))
            usable_length = wall_length - 2 * (MAX_FURNITURE_DEPTH + 0.15)
            slot_count = int(usable_length / SLOT_WIDTH)
            for index in range(slot_count):
                max_jitter = (usable_length / slot_count - SLOT_WIDTH) / 2
                offset = (
                    MAX_FURNITURE_DEPTH
                    + 0.15
                    + (index + 0.5) * usable_length / slot_count
                    + self._rng.uniform(-max_jitter, max_jitter)
                )
                yield start + offset / wall_length * (end - start), normal

    def _add_furniture_piece(
        self, boxes: list[FurnitureBox], colour: Colour, anchor: np.ndarray, normal: np.ndarray
    ) -> None:
        axes = np.array([np.cross((0, 1, 0), normal), (0, 1, 0), normal])
        for *bounds, brightness in boxes:
            corner, opposite = anchor + np.reshape(bounds, (3, 2)).T @ axes
            self._add_box(tuple(corner), tuple(opposite), colour, brightness)
