"""An exclusive lock on a run's root: a file lock locally, and a lease on S3.

Both expire if the owner dies.
"""

import _thread
import fcntl
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from infra.storage.paths import get_s3_path
from prospect.errors import InputError, ProspectError, StorageError

if TYPE_CHECKING:
    from infra.storage.s3 import S3Path

LOCK_FILE = ".lock"
LEASE_RENEWAL_SECONDS = 2.0
"""The interval at which the owner rewrites its lease on S3."""
LEASE_EXPIRY_SECONDS = 30.0
"""The time after which another run may take over a lease that has not been rewritten."""
LIVE_LEASE_SECONDS = 10.0
"""The age up to which `is_locked` takes a lease as a sign of a live owner."""
FILE_LOCK_TIMEOUT_SECONDS = 0.25
"""The time to wait for a file lock, which `is_locked` holds for an instant."""


def lock_output_directory(root: Path) -> AbstractContextManager[None]:
    """Return a context manager that holds the lock on `root`. It raises `InputError` if `root` is in use."""
    lease_path = get_s3_path(root / LOCK_FILE)
    return _Lease(lease_path).hold_lease() if lease_path else _hold_file_lock(root)


def is_locked(root: Path) -> bool:
    """Return whether a live process holds the lock on `root`. This writes nothing and does not wait."""
    path = root / LOCK_FILE
    with suppress(FileNotFoundError):
        if lease_path := get_s3_path(path):
            return lease_path.get_age_seconds() <= LIVE_LEASE_SECONDS
        with path.open("rb") as lock:
            return not _try_file_lock(lock, fcntl.LOCK_SH)
    return False


def _try_file_lock(lock: IO[Any], mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _build_in_use_error(root: object) -> InputError:
    return InputError(f"Another run is using {root}. Wait for it, or choose another --out.")


@contextmanager
def _hold_file_lock(root: Path) -> Iterator[None]:
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock = (root / LOCK_FILE).open("w")
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error.strerror}. Choose another --out.") from None
    with lock:
        deadline = time.monotonic() + FILE_LOCK_TIMEOUT_SECONDS
        while not _try_file_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise _build_in_use_error(root)
            time.sleep(FILE_LOCK_TIMEOUT_SECONDS / 10)
        yield


class _Lease:
    """An S3 object that its owner keeps rewriting with conditional writes.

    Nodes' clocks are never compared.
    """

    def __init__(self, path: "S3Path") -> None:
        self._path = path
        self._owner = uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._is_lost = False

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        self._acquire_lease()
        renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)
        renewal_thread.start()
        try:
            yield
        except KeyboardInterrupt:
            if self._is_lost:
                raise ProspectError(
                    f"Another run took {self._path.parent} over, so this one stopped."
                ) from None
            raise
        finally:
            self._released.set()
            renewal_thread.join(LEASE_RENEWAL_SECONDS)
            # During an outage, the lease is left to expire.
            if not self._is_lost and not renewal_thread.is_alive():
                with suppress(StorageError):
                    self._path.unlink()

    def _acquire_lease(self) -> None:
        initial_etag = self._get_etag()
        deadline = time.monotonic() + LEASE_EXPIRY_SECONDS - (self._get_min_age() if initial_etag else 0)
        current_etag = initial_etag
        while current_etag and current_etag == initial_etag and time.monotonic() < deadline:
            time.sleep(LEASE_RENEWAL_SECONDS / 2)
            current_etag = self._get_etag()
        if current_etag not in (None, initial_etag) or not self._write_lease(current_etag):
            raise _build_in_use_error(self._path.parent)

    def _renew_periodically(self) -> None:
        while not self._released.wait(LEASE_RENEWAL_SECONDS):
            with suppress(StorageError):
                etag = self._get_etag()
                if (etag and not self._is_owner()) or not self._write_lease(etag):
                    self._is_lost = True
                    # A shell's background job ignores SIGINT. The command line handles SIGTERM the same way.
                    ignores_sigint = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
                    _thread.interrupt_main(signal.SIGTERM if ignores_sigint else signal.SIGINT)
                    return

    def _write_lease(self, expected_etag: str | None) -> bool:
        condition = {"IfMatch": expected_etag} if expected_etag else {"IfNoneMatch": "*"}
        try:
            self._path.put_bytes(self._owner + uuid.uuid4().hex.encode(), **condition)
        except (FileExistsError, FileNotFoundError):
            return self._is_owner()  # A retried request can conflict with its own first attempt.
        return True

    def _is_owner(self) -> bool:
        with suppress(FileNotFoundError):
            return self._path.read_bytes().startswith(self._owner)
        return False

    def _get_min_age(self) -> float:
        """Return a lower bound of the seconds since the lease was last rewritten."""
        with suppress(FileNotFoundError):
            return max(self._path.get_age_seconds() - 1, 0)
        return 0

    def _get_etag(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._path.stat().st_ino
        return None
