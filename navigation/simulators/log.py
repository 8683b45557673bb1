"""The standard output and error of a simulator's process, where Habitat reports what it cannot load."""

import os
import re
import tempfile
from typing import IO, Self

MAX_LINE_COUNT = 5
HABITAT_PREFIX = re.compile(r"\[[\d:]+\]:(\[\w+\]:)*\[\w+\] \S+\(\d+\)::\S+ : ")
"""The time, severity, subsystem and source location at the start of Habitat's own lines."""
EXPECTED_LINE = re.compile(r"none, since scenes are unlit|\]:\[Warning\]:|SSD Load Failure")
"""Logged for valid scenes too: the environment map of `default.pbr_config.json`, and absent semantics."""
GL_BANNER = re.compile(r"Renderer: |OpenGL version: |Using (optional|driver) \w+:|    [\w-]+$")
"""Magnum's description of each new OpenGL context."""


class SimulatorLog:
    """A temporary file that the child process appends to."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._request_offset = 0

    @classmethod
    def open(cls) -> Self:
        """Return a log in a new temporary file, which `close` deletes."""
        return cls(tempfile.TemporaryFile())

    def start_request(self) -> None:
        """Exclude everything that has been logged so far from `read_lines`."""
        self._request_offset = self._get_size()

    def read_lines(self) -> list[str]:
        """Return the lines logged since `start_request`, except those that valid scenes also cause."""
        # `pread` does not move the file offset, which the child process shares.
        content = os.pread(self.file.fileno(), self._get_size() - self._request_offset, self._request_offset)
        lines = content.decode(errors="replace").splitlines()
        lines = [line for line in lines if line and not (EXPECTED_LINE.search(line) or GL_BANNER.match(line))]
        return [HABITAT_PREFIX.sub("", line) for line in lines]

    def format_error(self, message: str) -> str:
        """Return `message`, followed by the last `MAX_LINE_COUNT` lines of `read_lines`."""
        return "\n".join([message, *self.read_lines()[-MAX_LINE_COUNT:]])

    def close(self) -> None:
        """Close and delete the file."""
        self.file.close()

    def _get_size(self) -> int:
        return os.fstat(self.file.fileno()).st_size
