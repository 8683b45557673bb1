"""A command's log in its root. Each line is `TIME NODE pid=PID [TAG] TEXT`. This does not import Ray."""

import logging
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from infra.cluster.log_tags import TAG_MARKER, get_log_tag, use_log_tag
from infra.log_handlers import add_package_log_handler, remove_package_log_handler
from infra.storage.files import write_bytes
from infra.storage.paths import get_s3_path
from prospect.errors import ProspectError

logger = logging.getLogger(__name__)

LOG_DIRECTORY = "worker-logs"
"""The directory under a run's root that has one log file for each command."""
MIN_UPLOAD_INTERVAL_SECONDS = 5.0
MAX_UPLOAD_INTERVAL_SECONDS = 60.0
UPLOAD_BYTES_PER_SECOND = 2**16
"""S3 cannot append, so the interval between uploads grows with the log's size at this rate."""
UPLOAD_TIMEOUT_SECONDS = 15.0
"""The maximum time for which the final upload to S3 delays the end of a command."""


@contextmanager
def open_log_file(root: Path) -> Iterator["LogFile"]:
    """Yield a new log under `root`. It also receives the driver's records from threads that have a tag.

    The file is created with the first line. A storage failure is logged as a warning and never raised.
    """
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}.log"
    log_file = LogFile(root / LOG_DIRECTORY / name)
    # A daemon thread lets the process exit while boto3 is still retrying an unavailable S3.
    upload_thread = threading.Thread(target=log_file.upload_until_closed, daemon=True)
    upload_thread.start()
    handler = _DriverHandler(log_file)
    add_package_log_handler(handler)
    try:
        yield log_file
    finally:
        remove_package_log_handler(handler)
        log_file.closed.set()
        upload_thread.join(UPLOAD_TIMEOUT_SECONDS)
        log_file.finish_recording()


def select_tagged_lines(lines: Iterable[str], tags: Iterable[str]) -> list[str]:
    """Return those of a log's `lines` that have one of `tags`."""
    prefixes = tuple(f"[{tag}] " for tag in tags)
    return [line for line in lines if line.split(" ", 3)[-1].startswith(prefixes)]


class LogFile:
    """A log at `path`. A log on S3 is written locally and uploaded periodically."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.closed = threading.Event()
        self._is_remote = bool(get_s3_path(path))
        self._local_path: Path | None = None if self._is_remote else path
        self._written_bytes = 0
        self._uploaded_bytes = 0
        self._write_error: OSError | None = None
        self._write_lock = threading.RLock()
        self._active_tags: set[str] = set()
        self._stream_tags: dict[tuple[str, bool], str] = {}

    @contextmanager
    def activate_tag(self, tag: str) -> Iterator[None]:
        """Tag this thread's records and workers with `tag`, and all other lines while no other is active."""
        self._active_tags.add(tag)
        try:
            with use_log_tag(tag):
                yield
        finally:
            self._active_tags.discard(tag)

    def append_worker_lines(self, origin: str, is_stderr: bool, lines: Iterable[str]) -> None:
        """Append `lines` from one stream of the process `origin`, which is `NODE pid=PID`."""
        active_tags = self._active_tags.copy()
        default_tag = active_tags.pop() if len(active_tags) == 1 else None
        tagged_lines = []
        for line in lines:
            text, marker, tag = line.partition(TAG_MARKER)
            if text or not marker:
                tagged_lines.append((self._stream_tags.get((origin, is_stderr), default_tag), text))
            if marker:
                self._stream_tags[origin, is_stderr] = tag
        self._append_lines(origin, tagged_lines)

    def append_driver_text(self, tag: str, text: str) -> None:
        """Append each line of the driver's `text` under `tag`."""
        self._append_lines(f"driver pid={os.getpid()}", [(tag, line) for line in text.splitlines()])

    def _append_lines(self, origin: str, tagged_lines: list[tuple[str | None, str]]) -> None:
        if not tagged_lines:
            return
        prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} {origin}"
        lines = (f"{prefix} [{tag}] {text}\n" if tag else f"{prefix} {text}\n" for tag, text in tagged_lines)
        content = "".join(lines).encode(errors="replace")
        try:
            self._local_path = self._local_path or Path(tempfile.gettempdir(), f"prospect-{self.path.name}")
            self._local_path.parent.mkdir(exist_ok=True)
            with self._write_lock, self._local_path.open("ab") as file:
                file.write(content)
                self._written_bytes += len(content)
        except OSError as error:
            self._write_error = error

    def upload_until_closed(self) -> None:
        """Upload a remote log at intervals, and once more after `closed` is set."""
        is_closed = False
        while self._is_remote and not is_closed:
            interval = max(MIN_UPLOAD_INTERVAL_SECONDS, self._written_bytes / UPLOAD_BYTES_PER_SECOND)
            is_closed = self.closed.wait(min(interval, MAX_UPLOAD_INTERVAL_SECONDS))
            if self._local_path and self._uploaded_bytes < self._written_bytes:
                with suppress(ProspectError, OSError):  # `finish_recording` reports a failed last upload.
                    content = self._local_path.read_bytes()
                    write_bytes(self.path, content)
                    self._uploaded_bytes = len(content)

    def finish_recording(self) -> None:
        """Warn about lines that did not reach `path`, and delete the local copy of an uploaded log."""
        if self._write_error:
            logger.warning("warning: the workers' log %s is incomplete: %s", self.path, self._write_error)
        if not self._is_remote or not self._local_path:
            return
        if self._uploaded_bytes < self._written_bytes:
            logger.warning("warning: the workers' log was not uploaded. It is in %s.", self._local_path)
        else:
            with suppress(OSError):
                self._local_path.unlink()


class _DriverHandler(logging.Handler):
    def __init__(self, log_file: LogFile) -> None:
        super().__init__()
        self._log_file = log_file

    def emit(self, record: logging.LogRecord) -> None:
        if tag := get_log_tag():
            self._log_file.append_driver_text(tag, self.format(record))
