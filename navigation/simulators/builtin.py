"""The built-in simulator: the same `.glb` files through moderngl, with grid navigation on one floor."""

import gc
import math
from pathlib import Path
from typing import Any

import numpy as np

from navigation.geometry import Point, Pose, compute_bearing, compute_path_length, translate_point, wrap_angle
from navigation.simulators.child import FORWARD, LEFT, RIGHT, STOP, Backend, serve_requests
from navigation.simulators.grid import NavigationGrid
from navigation.simulators.meshes import collect_triangles, load_meshes
from navigation.simulators.renderer import Renderer
from prospect.embodiment import Embodiment

VERSION = 1
"""Increment this whenever rendered frames or motion change."""
STRAIGHT_BIAS = 0.7
"""Heading error, in turn actions, that the planner accepts to continue straight. It prevents zigzags."""


class BuiltinBackend(Backend):
    """The back end that renders with `Renderer` and navigates on a `NavigationGrid`."""

    def start(self, embodiment: dict[str, Any], render_device: str | None) -> str:
        """Initialise the back end and return its name. A `render_device` of None disables rendering."""
        self.embodiment = Embodiment(**embodiment)
        self.turn_radians = math.radians(self.embodiment.turn)
        self.renderer = Renderer.open(self.embodiment.camera, render_device) if render_device else None
        return f"builtin {VERSION}"

    def load(self, scene: str) -> None:
        meshes = load_meshes(Path(scene), textures=bool(self.renderer))
        self.grid = NavigationGrid.from_triangles(
            collect_triangles(meshes), self.embodiment.height, self.embodiment.radius
        )
        if self.renderer:
            self.renderer.load(meshes)
        gc.collect()  # Meshes and grids have reference cycles, so dozens of old scenes would stay in memory.

    def apply_action(self, pose: Pose, action: int) -> Pose:
        position = pose[:3]
        yaw = pose[3]
        if action != FORWARD:
            angle = self.turn_radians if action == LEFT else -self.turn_radians
            return (*position, wrap_angle(yaw + angle))
        target = translate_point(position, yaw, self.embodiment.step)
        return (*self.grid.step(position, target, self.embodiment.sliding), yaw)

    def render_frames(self, poses: list[Pose]) -> bytes:
        assert self.renderer
        return b"".join(map(self.renderer.render_frame, poses))

    def find_path(self, start: Point, end: Point) -> list[Point]:
        return list(self.grid.find_route(start, end))

    def compute_geodesic_distance(self, start: Point, end: Point) -> float:
        route = self.find_path(start, end)
        return compute_path_length(route) if route else math.inf

    def plan_action(self, pose: Pose, goal: Point, radius: float) -> int | None:
        """Turn towards the path's next corner as far as a collision-free step allows, then step."""
        position = pose[:3]
        is_near_goal = math.dist(position[::2], goal[::2]) < radius
        if is_near_goal and self.compute_geodesic_distance(position, goal) < radius:
            return STOP
        corner = self.grid.find_next_corner(position, goal)
        if corner is None:
            return None
        turn_count = self._select_turn_count(pose, corner)
        if turn_count is None:
            return None
        if turn_count == 0:
            return FORWARD
        return LEFT if turn_count > 0 else RIGHT

    def snap_point(self, point: Point) -> Point | None:
        return self.grid.snap_point(point)

    def sample_points(self, count: int, seed: int) -> list[Point]:
        return self.grid.sample_points(count, np.random.default_rng(seed))

    def _select_turn_count(self, pose: Pose, corner: Point) -> int | None:
        """Return the number of left turns (negative for right) after which a step is collision-free.

        It is the one whose heading is closest to `corner`, or None if every direction is blocked.
        """
        position = pose[:3]
        yaw = pose[3]
        ideal_count = wrap_angle(compute_bearing(position, corner) - yaw) / self.turn_radians
        max_count = math.ceil(math.pi / self.turn_radians)
        candidates = sorted(
            range(-max_count, max_count + 1),
            key=lambda count: abs(count - ideal_count) - STRAIGHT_BIAS * (count == 0),
        )
        origin = self.grid.snap_point(position) or position
        for turn_count in candidates:
            target = translate_point(origin, yaw + turn_count * self.turn_radians, self.embodiment.step)
            if self.grid.is_segment_clear(origin, target):
                return turn_count
        return None


if __name__ == "__main__":
    gc.freeze()  # Exclude the imported modules from later collections.
    serve_requests(BuiltinBackend())
