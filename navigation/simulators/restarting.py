"""Recovery from simulator crashes and timeouts.

A simulator holds no episode state, so only the failed request has to be repeated after a restart.
"""

from typing import Any

from navigation.simulators.simulator import Simulator, SimulatorError
from prospect.errors import InputError, ProspectError

MAX_REQUEST_ATTEMPTS = 2
MAX_CONSECUTIVE_FAILURES = 10
"""Number of consecutive requests that may fail all their attempts before the simulator is deemed broken."""


class RestartingSimulator(Simulator):
    """A `Simulator` that restarts its process and retries when a request fails.

    `SimulatorError` means that the request failed in a new process too; other requests may still succeed.
    After `MAX_CONSECUTIVE_FAILURES` such requests, it raises `ProspectError` instead.
    """

    _needs_restart = False
    _consecutive_failure_count = 0

    def _call_backend(self, method: str, *arguments: Any) -> Any:
        if method == "start":
            return super()._call_backend(method, *arguments)
        for _ in range(MAX_REQUEST_ATTEMPTS):
            try:
                if self._needs_restart:
                    self._restart_process(reload_scene=method != "load")
                result = super()._call_backend(method, *arguments)
            except (SimulatorError, InputError) as error:  # `InputError` means that the restart failed.
                self._needs_restart = True
                reason = str(error)
            else:
                self._needs_restart = False
                if method != "load":  # A simulator that can only load scenes is still broken.
                    self._consecutive_failure_count = 0
                return result
        self._consecutive_failure_count += 1
        if self._consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
            raise ProspectError(
                f"The simulator failed {MAX_CONSECUTIVE_FAILURES} requests in a row. The last error: {reason}"
            )
        raise SimulatorError(reason)

    def _restart_process(self, reload_scene: bool) -> None:
        scene = self._scene
        self.close()
        try:
            self._start_process()
        finally:
            self._scene = scene
        if scene and reload_scene:
            super()._call_backend("load", str(scene.absolute()))
