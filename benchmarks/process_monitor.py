"""A command's time and memory, stage by stage."""

import collections
import contextlib
import re
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from benchmarks.commands import PROSPECT


class PeakMemory(NamedTuple):
    """Peak resident memory, in MB. `|` gives the maximum of each field."""

    driver: int = 0
    worker: int = 0
    """The largest other process: a worker, a rank, a simulator or a part of Ray."""

    def __or__(self, other: "PeakMemory") -> "PeakMemory":
        return PeakMemory(*map(max, self, other))


class MonitoredCommand:
    """The duration, output and memory of one command. A stage ends at the output line that names it."""

    seconds: float

    def __init__(self, process: psutil.Popen) -> None:
        self.peaks = [PeakMemory()]
        """For each line of standard error, the peak since the previous line."""
        self.lines: list[str] = []
        self._process = process

    @classmethod
    def run(cls, *arguments: object, interrupt: Callable[[], bool] = lambda: False) -> Self:
        """Run `prospect` with `arguments` until it exits or `interrupt()` is true. Exit if it fails."""
        command = cls(psutil.Popen([PROSPECT, *map(str, arguments)], stderr=subprocess.PIPE, text=True))
        command._monitor_process(interrupt)
        return command

    def _monitor_process(self, interrupt: Callable[[], bool]) -> None:
        reader = threading.Thread(target=self._read_stderr)
        start_time = time.perf_counter()
        reader.start()
        while self._process.poll() is None and not interrupt():
            with contextlib.suppress(psutil.Error):
                driver, *others = map(
                    _read_and_reset_peak, [self._process, *self._process.children(recursive=True)]
                )
                self.peaks[-1] |= PeakMemory(driver, max(others, default=0))
            time.sleep(0.5)
        self.seconds = time.perf_counter() - start_time
        if self._process.poll() is None:
            self._process.terminate()
        elif self._process.wait():
            raise SystemExit("".join(self.lines))
        reader.join()

    def get_peak_by_stage(self) -> dict[str, PeakMemory]:
        """Return the peak memory by the first word of each output line, which is a stage's name."""
        peaks = collections.defaultdict[str, PeakMemory](PeakMemory)
        for line, peak in zip(self.lines, self.peaks, strict=False):
            peaks[line.split(" ")[0]] |= peak
        return peaks

    def _read_stderr(self) -> None:
        for line in self._process.stderr:
            self.peaks[-1] |= PeakMemory(_read_and_reset_peak(self._process))
            self.lines.append(line)
            self.peaks.append(PeakMemory())


def _read_and_reset_peak(process: psutil.Process) -> int:
    """Return the peak resident MB since the last call. The kernel tracks it, so no short peak is missed."""
    try:
        match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    except (FileNotFoundError, ProcessLookupError):
        return 0
    return round(int(match[1]) * 1024 / 1e6) if match else 0
