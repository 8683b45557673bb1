"""The script that runs inside Habitat's interpreter, and the request loop that both back ends share.

It imports nothing from this project, and must run on Python 3.9, numpy 1.x and habitat-sim 0.2.4.
Only built-in types cross the pipe. `Simulator` documents each request.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import os
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from navigation.geometry import Point, Pose

MIN_HABITAT_VERSION = (0, 2, 4)
MAX_HABITAT_VERSION = (0, 3, 4)
STOP, FORWARD, LEFT, RIGHT = range(4)
GL_RENDERER = 0x1F01
MAX_EGL_DEVICES = 64
MESA_ADVICE = (
    "Rendering without a GPU needs Mesa's OpenGL through EGL. On Debian or Ubuntu: "
    "apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libopengl0"
)
NVIDIA_ADVICE = (
    "Rendering on a GPU needs NVIDIA's EGL library, libEGL_nvidia.so.0, which a compute-only driver lacks. "
    "Install the driver's OpenGL package (on Ubuntu, libnvidia-gl-VERSION), or start the container with "
    "NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility. A file in /usr/share/glvnd/egl_vendor.d must name "
    "that library, and the loaders must be installed (libegl1, libgl1 and libopengl0). "
    "Or set simulator.device=cpu, which renders on the CPU and keeps the policy on the GPU."
)
RENDER_ADVICE = {"gpu": NVIDIA_ADVICE, "cpu": MESA_ADVICE, "default": MESA_ADVICE}
"""Advice by render device: the process's first CUDA device, a software renderer, or EGL's first device."""


class BackendError(Exception):
    """A request failed, with a message that is written for the user."""


class Backend:
    """The base of both back ends. `Simulator` calls its methods by name.

    A subclass implements the four methods that raise `NotImplementedError`, as well as `start`, `load`,
    `render_frames`, `find_path` and `sample_points`.
    """

    def apply_action(self, pose: Pose, action: int) -> Pose:
        """Return the pose after executing `action`, which is not STOP, from `pose`."""
        raise NotImplementedError

    def plan_action(self, pose: Pose, goal: Point, radius: float) -> int | None:
        """Return the next action towards `goal`, STOP within `radius` of it, or None if planning fails."""
        raise NotImplementedError

    def compute_geodesic_distance(self, start: Point, end: Point) -> float:
        """Return the length of a shortest path from `start` to `end`, or infinity if there is none."""
        raise NotImplementedError

    def snap_point(self, point: Point) -> Point | None:
        raise NotImplementedError

    def get_renderer_name(self) -> str:
        name = load_gl_function("glGetString", ctypes.c_char_p, ctypes.c_uint)(GL_RENDERER)
        return name.decode() if name else "an unknown device"

    def apply_actions(self, pose: Pose, actions: list[int]) -> list[Pose]:
        poses = []
        for action in actions:
            if action != STOP:
                pose = self.apply_action(pose, action)
            poses.append(pose)
        return poses

    def plan_actions(
        self, pose: Pose, goal: Point, radius: float, limit: int
    ) -> tuple[list[int], Pose] | None:
        actions: list[int] = []
        while len(actions) < limit:
            action = self.plan_action(pose, goal, radius)
            if action is None:
                return None
            if action == STOP:
                break
            actions.append(action)
            pose = self.apply_action(pose, action)
        return actions, pose

    def compute_geodesic_distances(self, positions: list[Point], goals: list[Point]) -> list[float]:
        distances = {
            start: min(self.compute_geodesic_distance(start, goal) for goal in goals)
            for start in set(positions)
        }
        return [distances[start] for start in positions]

    def project_to_floor(self, points: list[Point]) -> list[Point]:
        heights = {point: (self.snap_point(point) or point)[1] for point in set(points)}
        return [(point[0], heights[point], point[2]) for point in points]


class HabitatBackend(Backend):
    """The back end that wraps habitat-sim."""

    def start(self, embodiment: dict[str, Any], render_device: str | None) -> str:
        """Initialise Habitat and return its name. A `render_device` of None disables rendering."""
        try:
            import habitat_sim
        except ImportError as error:
            advice = "Install it there, or set simulator.python to an interpreter that has it."
            if re.search(r"lib(E|Open)?GL", str(error)):
                advice = RENDER_ADVICE[render_device or "default"]
            raise BackendError(f"{sys.executable} cannot import habitat_sim ({error}). {advice}") from None
        version = detect_version(habitat_sim)
        check_version(version)
        self.habitat = habitat_sim
        self.embodiment = embodiment
        self.render_device = render_device
        if render_device != "gpu":
            # Habitat reads `data/default.pbr_config.json` from here. Its default configuration takes 12 s
            # on a CPU to prepare light maps, which an unlit scene never uses.
            os.chdir(Path(__file__).parent)
        if render_device == "cpu":
            self.gl_application = _create_software_context()
        # An empty scene creates an OpenGL context, so a missing library is reported at startup.
        self.sim: Any = habitat_sim.Simulator(self._build_configuration("NONE"))
        return f"habitat-sim {version}"

    def load(self, scene: str) -> None:
        # Habitat retains every loaded scene until it is closed. With no renderer, `destroy=False` segfaults.
        if self.sim is not None:
            self.sim.close(destroy=self.render_device is None)
        self.sim = None  # If the next line raises, the closed simulator must not be closed again.
        self.sim = self.habitat.Simulator(self._build_configuration(scene))
        self.agent = self.sim.get_agent(0)
        self.pathfinder = self.sim.pathfinder
        self.followers: dict[float, Any] = {}
        navmesh_settings = self.habitat.NavMeshSettings()
        navmesh_settings.agent_height = self.embodiment["height"]
        navmesh_settings.agent_radius = self.embodiment["radius"]
        # From 0.2.5 on, Habitat builds no navmesh by default, and then runs without collisions.
        if self.pathfinder.is_loaded and self.pathfinder.nav_mesh_settings == navmesh_settings:
            return
        if not self.sim.recompute_navmesh(self.pathfinder, navmesh_settings):
            raise BackendError("Habitat finds no navigable floor. A .glb scene must be Z-up and in metres.")

    def find_unreadable_texture(self, scene: str) -> str | None:
        """Return the index and name of the first texture that Magnum cannot decode. Habitat logs neither."""
        trade = importlib.import_module("magnum.trade")
        manager = trade.ImporterManager()
        importer = manager.load_and_instantiate("AnySceneImporter")
        importer.open_file(scene)
        for index in range(importer.texture_count):
            name = importer.texture_name(index)
            try:
                image_index = importer.texture(index).image
                name = name or importer.image2d_name(image_index)
                for level in range(importer.image2d_level_count(image_index)):
                    importer.image2d(image_index, level)
            except RuntimeError:
                return f"texture {index}" + (f" ({name!r})" if name else "")
        return None

    def apply_action(self, pose: Pose, action: int) -> Pose:
        if action != FORWARD:
            direction = 1 if action == LEFT else -1
            turn = math.radians(self.embodiment["turn"]) * direction
            return (*pose[:3], math.remainder(pose[3] + turn, math.tau))
        self._set_agent_pose(pose)
        self.agent.act(FORWARD)
        return (*_to_point(self.agent.scene_node.absolute_translation), pose[3])

    def render_frames(self, poses: list[Pose]) -> bytes:
        camera = self.embodiment["camera"]
        frames = np.empty((len(poses), camera["height"], camera["width"], 3), np.uint8)
        for pose, frame in zip(poses, frames):
            self._set_agent_pose(pose)
            rgba_frame = self.sim.get_sensor_observations()["rgb"]
            for channel in range(3):  # Several times faster than copying pixel by pixel.
                frame[..., channel] = rgba_frame[..., channel]
        return frames.tobytes()

    def compute_geodesic_distance(self, start: Point, end: Point) -> float:
        return float(self._find_shortest_path(start, end).geodesic_distance)

    def find_path(self, start: Point, end: Point) -> list[Point]:
        return [_to_point(corner) for corner in self._find_shortest_path(start, end).points]

    def plan_action(self, pose: Pose, goal: Point, radius: float) -> int | None:
        if radius not in self.followers:
            self.followers[radius] = self.sim.make_greedy_follower(0, radius, stop_key=STOP)
        follower = self.followers[radius]
        follower.reset()  # Clear its action history, which belongs to other episodes.
        self._set_agent_pose(pose)
        try:
            return follower.next_action_along(_to_vector(goal))
        except self.habitat.errors.GreedyFollowerError:
            return None

    def snap_point(self, point: Point) -> Point | None:
        snapped = _to_point(self.pathfinder.snap_point(_to_vector(point)))
        return None if math.isnan(snapped[0]) else snapped

    def sample_points(self, count: int, seed: int) -> list[Point]:
        self.pathfinder.seed(seed)
        return [_to_point(self.pathfinder.get_random_navigable_point()) for _ in range(count)]

    def _set_agent_pose(self, pose: Pose) -> None:
        rotation = _to_vector((0.0, math.sin(pose[3] / 2), 0.0, math.cos(pose[3] / 2)))
        self.agent.set_state(self.habitat.AgentState(_to_vector(pose[:3]), rotation), reset_sensors=False)

    def _find_shortest_path(self, start: Point, end: Point) -> Any:
        shortest_path = self.habitat.ShortestPath()
        shortest_path.requested_start = _to_vector(start)
        shortest_path.requested_end = _to_vector(end)
        self.pathfinder.find_path(shortest_path)
        return shortest_path

    def _build_configuration(self, scene: str) -> Any:
        habitat = self.habitat
        camera = self.embodiment["camera"]
        simulator_config = habitat.SimulatorConfiguration()
        simulator_config.scene_id = scene
        simulator_config.allow_sliding = self.embodiment["sliding"]
        simulator_config.gpu_device_id = 0 if self.render_device == "gpu" else -1
        simulator_config.enable_physics = False
        simulator_config.load_semantic_mesh = False
        sensor = habitat.CameraSensorSpec()
        sensor.uuid = "rgb"
        sensor.sensor_type = habitat.SensorType.COLOR
        sensor.hfov = camera["hfov"]
        sensor.resolution = [camera["height"], camera["width"]]
        sensor.position = _to_vector((0.0, camera["elevation"], 0.0))
        agent = habitat.AgentConfiguration(height=self.embodiment["height"], radius=self.embodiment["radius"])
        # Without a sensor, Habitat creates no OpenGL context.
        agent.sensor_specifications = [sensor] if self.render_device else []
        agent.action_space = {
            FORWARD: habitat.ActionSpec("move_forward", habitat.ActuationSpec(self.embodiment["step"])),
            LEFT: habitat.ActionSpec("turn_left", habitat.ActuationSpec(self.embodiment["turn"])),
            RIGHT: habitat.ActionSpec("turn_right", habitat.ActuationSpec(self.embodiment["turn"])),
        }
        return habitat.Configuration(simulator_config, [agent])


def detect_version(habitat_sim: Any) -> str:
    """Return the release of `habitat_sim`. 0.3.4 has `__version__` 0.3.3, but added `Agent.sensors`."""
    if habitat_sim.__version__ == "0.3.3" and hasattr(habitat_sim.Agent, "sensors"):
        return "0.3.4"
    return habitat_sim.__version__


def check_version(version: str) -> None:
    """Raise `BackendError` unless habitat-sim `version` is supported."""
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if not MIN_HABITAT_VERSION <= release <= MAX_HABITAT_VERSION:
        oldest = ".".join(map(str, MIN_HABITAT_VERSION))
        newest = ".".join(map(str, MAX_HABITAT_VERSION))
        raise BackendError(
            f"habitat-sim {version} is not supported. Install a version from {oldest} to {newest}."
        )


def load_gl_function(name: str, result_type: Any, *argument_types: Any) -> Any:
    """Return the EGL or OpenGL function `name`, with the given ctypes signature.

    It acts on the current context, regardless of the library that created the context.
    """
    egl = ctypes.CDLL("libEGL.so.1")
    get_address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("eglGetProcAddress", egl))
    return ctypes.CFUNCTYPE(result_type, *argument_types)(get_address(name.encode()))


def list_egl_handles() -> list[int]:
    """Return the handle of each EGL device."""
    pointer = ctypes.c_void_p
    query_devices = load_gl_function("eglQueryDevicesEXT", ctypes.c_int, ctypes.c_int, pointer, pointer)
    handles = (pointer * MAX_EGL_DEVICES)()
    device_count = ctypes.c_int()
    query_devices(MAX_EGL_DEVICES, handles, ctypes.byref(device_count))
    return [handle for handle in handles[: device_count.value] if handle]


def _create_software_context() -> Any:
    """Create a software Magnum context. Habitat would use EGL's first device, which may be a GPU."""
    egl = importlib.import_module("magnum.platform.egl")
    # Only Mesa is loaded, and it lists its software device after the hardware ones.
    os.environ["MAGNUM_DEVICE"] = str(max(len(list_egl_handles()) - 1, 0))
    return egl.WindowlessApplication()


def _to_vector(values: tuple[float, ...]) -> np.ndarray:
    return np.array(values, dtype=np.float32)


def _to_point(vector: Any) -> Point:
    """Convert a numpy array or, from Habitat 0.3.3 on, a Magnum vector."""
    return float(vector[0]), float(vector[1]), float(vector[2])


def serve_requests(backend: Backend) -> None:
    """Call `backend` for each request until the parent closes the pipe whose descriptor is `sys.argv[1]`.

    A request is `(method, arguments)`, and a response is `(error_message, result)`.
    """
    connection = Connection(int(sys.argv[1]))
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((None, getattr(backend, method)(*arguments)))
        except BackendError as error:
            connection.send((str(error), None))
        except Exception as error:
            connection.send((f"the simulator's `{method}` failed with {error!r}", None))


if __name__ == "__main__":
    serve_requests(HabitatBackend())
