"""The interface to a simulator, which runs in a child process.

The child may use another interpreter, and an OpenGL crash or hang in it does not affect the parent.
"""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import PositiveFloat, field_validator

from navigation.geometry import Point, Pose
from navigation.simulators import child
from navigation.simulators.log import SimulatorLog
from prospect.actions import Action
from prospect.embodiment import Embodiment
from prospect.errors import InputError, ProspectError
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, Settings

MAX_MESSAGE_BYTES = 2**20
"""Size limit of the frames in one response. A pipe copies longer messages much more slowly."""
PLAN_CACHE_SIZE = 1024
"""Number of cached `plan_actions` results. All instructions of one path request the same plans."""
MESA_VENDOR_FILE = Path(__file__).parent / "data" / "mesa_egl_vendor.json"
SKIPPED_ASSET_PATTERN = re.compile("Cannot load (?P<texture>texture)|Material load failed")
"""Habitat logs this and continues. Rendering then segfaults, or shows a blank surface."""


class SimulatorError(ProspectError):
    """The simulator crashed, timed out or rejected a request."""


class SimulatorSettings(Settings):
    """Which simulator to run, and how."""

    backend: Literal["auto", "builtin", "habitat"] = "auto"
    """The simulator to use. `auto` selects Habitat if it is installed or `simulator.python` is set, and
    otherwise the built-in simulator."""
    python: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Path of the Python interpreter that has habitat-sim installed. The default is the current one."""
    device: Annotated[Literal["auto", "cpu"], EXCLUDE_FROM_FINGERPRINT] = "auto"
    """The device that renders frames. `auto` uses the worker's GPU if it has one. `cpu` uses Mesa's software
    renderer, even if the policy runs on a GPU."""
    timeout: Annotated[PositiveFloat, EXCLUDE_FROM_FINGERPRINT] = 300.0
    """Seconds to wait for the simulator's response to one request before its process is killed."""

    @field_validator("python")
    @classmethod
    def _resolve_python_path(cls, python: str | None) -> str | None:
        """Make a relative path absolute, because workers run in another working directory."""
        return str(Path(python).expanduser().absolute()) if python and "/" in python else python

    def build_command(self) -> list[str]:
        """Return the child process's command line, without its last argument, the pipe's descriptor."""
        has_habitat = self.python or importlib.util.find_spec("habitat_sim")
        if self.backend == "habitat" or (self.backend == "auto" and has_habitat):
            return [self.python or sys.executable, child.__file__]
        return [sys.executable, "-P", "-m", "navigation.simulators.builtin"]


def is_builtin(simulator_name: str) -> bool:
    """Return whether `simulator_name`, a value of `Simulator.name`, names the built-in simulator."""
    return simulator_name.startswith("builtin")


class Simulator:
    """A client of one simulator process. Create it with `start`, and release it with `close`.

    It holds one scene and no episode state, so it serves any number of concurrent episodes. Every request
    raises `SimulatorError` if the process crashes, times out or rejects it.
    """

    name: str
    """The back end and its version, as recorded in results."""
    process: subprocess.Popen[bytes]
    _connection: Connection
    _log: SimulatorLog
    _timeout: float

    def __init__(
        self, settings: SimulatorSettings, embodiment: Embodiment, render_device: str | None
    ) -> None:
        self.embodiment = embodiment
        self._settings = settings
        self._render_device = render_device
        self._scene: Path | None = None
        self._request_plan_cached = functools.lru_cache(PLAN_CACHE_SIZE)(self._request_plan)

    @classmethod
    def start(
        cls, settings: SimulatorSettings, embodiment: Embodiment, gpu: bool = False, *, render: bool = True
    ) -> Self:
        """Start a simulator process and return its client. Raises `InputError` if it cannot start.

        `gpu` is whether the worker has a GPU. With `render=False` the simulator only navigates, and needs no
        OpenGL.
        """
        render_device = _select_render_device(settings, gpu) if render else None
        simulator = cls(settings, embodiment, render_device)
        simulator._start_process()
        return simulator

    def get_renderer_name(self) -> str:
        """Return OpenGL's name for the rendering device."""
        return self._call_backend("get_renderer_name")

    def load(self, scene: Path) -> None:
        """Load the file `scene`, unless it is already loaded.

        Raises `SimulatorError` if it cannot be read or, when rendering, if any of its textures cannot.
        """
        if scene != self._scene:
            self._scene = scene
            try:
                self._call_backend("load", str(scene.absolute()))
                self._check_loaded_assets(scene)
            except SimulatorError:
                self._scene = None
                raise

    def apply_actions(self, pose: Pose, actions: Sequence[Action]) -> list[Pose]:
        """Execute `actions` from `pose`, and return the pose after each one."""
        return self._call_backend("apply_actions", pose, [int(action) for action in actions])

    def render_frames(self, poses: Sequence[Pose]) -> np.ndarray:
        """Return the RGB frame at each of `poses`, as uint8 [len(poses), height, width, 3]."""
        if not self._render_device:
            raise ValueError("This simulator was started with render=False.")
        camera = self.embodiment.camera
        frames = np.empty((len(poses), camera.height, camera.width, 3), np.uint8)
        batch_size = max(MAX_MESSAGE_BYTES // (3 * camera.height * camera.width), 1)
        for start in range(0, len(poses), batch_size):
            batch = slice(start, start + batch_size)
            pixels = self._call_backend("render_frames", list(poses[batch]))
            frames[batch] = np.frombuffer(pixels, np.uint8).reshape(-1, *frames.shape[1:])
        return frames

    def compute_geodesic_distances(self, positions: Sequence[Point], goals: Sequence[Point]) -> list[float]:
        """Return each position's geodesic distance to the nearest of `goals`, or infinity without a path."""
        return self._call_backend("compute_geodesic_distances", list(positions), list(goals))

    def find_path(self, start: Point, end: Point) -> list[Point]:
        """Return the corners of a shortest path, including `start` and `end`, or [] if there is none."""
        return self._call_backend("find_path", start, end)

    def plan_actions(
        self, pose: Pose, goal: Point, radius: float, limit: int
    ) -> tuple[list[Action], Pose] | None:
        """Return up to `limit` actions from `pose` towards `goal`, and the pose in which they end.

        Fewer than `limit` actions means that they end within `radius` metres of `goal`. Returns None if the
        planner fails.
        """
        plan = self._request_plan_cached(self._scene, pose, goal, radius, limit)
        if plan is None:
            return None
        action_codes, end_pose = plan
        return [Action(code) for code in action_codes], end_pose

    def snap_point(self, point: Point) -> Point | None:
        """Return the navigable point nearest to `point`, or None if none is close.

        Habitat's navigable points are slightly above the visible floor.
        """
        return self._call_backend("snap_point", point)

    def project_to_floor(self, points: Sequence[Point]) -> list[Point]:
        """Return each point at the height of the nearest navigable point, or unchanged if none is close."""
        return self._call_backend("project_to_floor", list(points))

    def sample_points(self, count: int, seed: int) -> list[Point]:
        """Return `count` random navigable points, determined by `seed`. They need not be connected."""
        return self._call_backend("sample_points", count, seed % 2**31)

    def close(self) -> None:
        """Kill the child process, and close its pipe and log."""
        self.process.kill()
        self.process.wait()
        self._connection.close()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_process(self) -> None:
        """Start a child process that has no scene, and initialise its back end."""
        self._scene = None
        self._timeout = self._settings.timeout
        self._request_plan_cached.cache_clear()
        self._log = SimulatorLog.open()
        self._connection, child_connection = Pipe()
        command = self._settings.build_command()
        try:
            self.process = subprocess.Popen(
                [*command, str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log.file,
                stderr=self._log.file,
                env=_build_environment(self._settings),
            )
        except OSError as error:
            raise InputError(f"simulator.python: cannot run {command[0]}: {error.strerror}.") from None
        finally:
            child_connection.close()
        try:
            self.name = self._call_backend("start", self.embodiment.model_dump(), self._render_device)
        except SimulatorError as error:
            self.close()
            raise InputError(str(error)) from None

    def _request_plan(self, _scene: Path | None, *arguments: Any) -> tuple[list[int], Pose] | None:
        """`_scene` is only part of the cache key."""
        return self._call_backend("plan_actions", *arguments)

    def _check_loaded_assets(self, scene: Path) -> None:
        """Raise if Habitat skipped a texture or a material. Its importer logs the cause just before."""
        lines = self._log.read_lines()
        for index, line in enumerate(lines):
            match = SKIPPED_ASSET_PATTERN.search(line)
            if match:
                causes = lines[max(index - 1, 0) : index + 1]
                asset = self._find_unreadable_texture(scene) if match["texture"] else "a material"
                raise SimulatorError("\n".join([f"{scene}: Habitat cannot read {asset}.", *causes]))

    def _find_unreadable_texture(self, scene: Path) -> str:
        try:
            return self._call_backend("find_unreadable_texture", str(scene.absolute())) or "a texture"
        except SimulatorError:  # Older releases' Magnum bindings cannot list textures.
            return "a texture"

    def _call_backend(self, method: str, *arguments: Any) -> Any:
        """Call `method` of the child's `child.Backend` with `arguments`, and return its result."""
        if method != "start":  # The process may already have logged why it cannot start.
            self._log.start_request()
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(self._timeout):
                symptom = f"did not respond for {self._timeout:g} s (simulator.timeout)"
                raise self._kill_and_build_error(symptom, method)
            error_message, result = self._connection.recv()
        except (EOFError, OSError):
            raise self._kill_and_build_error("crashed", method) from None
        if error_message:
            message = f"{self._scene}: {error_message}" if self._scene else error_message
            raise SimulatorError(self._log.format_error(message) if method == "load" else message)
        return result

    def _kill_and_build_error(self, symptom: str, method: str) -> SimulatorError:
        self.process.kill()
        advice = child.RENDER_ADVICE[self._render_device] if self._render_device else ""
        context = f"in {self._scene}" if self._scene else f"with no scene. {advice}"
        return SimulatorError(self._log.format_error(f"The simulator {symptom} during `{method}`, {context}"))


def _select_render_device(settings: SimulatorSettings, gpu: bool) -> str:
    """Return a key of `child.RENDER_ADVICE`."""
    if settings.device == "cpu":
        return "cpu"
    return "gpu" if gpu else "default"


def _build_environment(settings: SimulatorSettings) -> dict[str, str]:
    # Each process is single-threaded, because parallelism comes from running several simulators.
    environment = {"LP_NUM_THREADS": "0", "OPENBLAS_NUM_THREADS": "1", **os.environ}
    if settings.device == "cpu":  # Hide the EGL devices of all vendors except Mesa.
        environment["__EGL_VENDOR_LIBRARY_FILENAMES"] = str(MESA_VENDOR_FILE)
    return environment
