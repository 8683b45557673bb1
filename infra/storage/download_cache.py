"""A node's cache of downloads, which its processes share. The least recently used entries are evicted.

An entry is a directory. A process holds a shared lock on ENTRY.pin while it may be using the entry, and
eviction needs the exclusive lock. The kernel releases a dead process's locks.
"""

import collections
import fcntl
import math
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from prospect.errors import InputError

LIMIT_VARIABLE = "PROSPECT_DOWNLOAD_CACHE_GB"
DEFAULT_LIMIT_GB = 100
ENTRY_PATTERN = "[0-9a-f]" * 24
"""Matches entry names, which are `hash_json` digests. Other files in the directory are never evicted."""
MAX_PINNED_ENTRIES = 128
"""A process pins its latest entries until `release_pins` or its exit. Each takes a file descriptor."""

_pins: collections.OrderedDict[Path, IO[str]] = collections.OrderedDict()
_pins_lock = threading.Lock()


def ensure_entry(entry: Path, size_bytes: int, download: Callable[[Path], None]) -> None:
    """Pin `entry`. If it is absent, free `size_bytes` and call `download` with an empty directory to fill."""
    max_bytes = get_limit_bytes()
    _pin_entry(entry)
    with entry.with_suffix(".lock").open("w") as download_lock:
        fcntl.flock(download_lock, fcntl.LOCK_EX)
        if not entry.exists():
            temporary_directory = entry.with_suffix(".draft")
            shutil.rmtree(temporary_directory, ignore_errors=True)
            _evict_entries(entry.parent, size_bytes, max_bytes)
            temporary_directory.mkdir()
            download(temporary_directory)
            temporary_directory.rename(entry)
        os.utime(entry)


def get_limit_bytes() -> float:
    """Return the cache's size limit. Raises `InputError` if `LIMIT_VARIABLE` has an invalid value."""
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        limit_gb = float(text)
        if 0 <= limit_gb < math.inf:
            return limit_gb * 1e9
    raise InputError(f"{LIMIT_VARIABLE} must be a non-negative number of gigabytes, not {text!r}.")


def release_pins() -> None:
    """Allow the eviction of every entry that this process has used."""
    with _pins_lock:
        while _pins:
            _pins.popitem()[1].close()


def _pin_entry(entry: Path) -> None:
    pin = entry.with_suffix(".pin").open("a+")
    fcntl.flock(pin, fcntl.LOCK_SH)
    with _pins_lock:
        previous_pin = _pins.pop(entry, None)
        if previous_pin:
            previous_pin.close()
        _pins[entry] = pin
        if len(_pins) > MAX_PINNED_ENTRIES:
            _pins.popitem(last=False)[1].close()


def _evict_entries(cache_directory: Path, incoming_bytes: int, max_bytes: float) -> None:
    """Evict until `incoming_bytes` fit both `max_bytes` and the disk, or only pinned entries remain."""
    entries = _list_entries(cache_directory)
    used_bytes = sum(size_bytes for _, size_bytes, _ in entries)
    available_bytes = min(max_bytes - used_bytes, shutil.disk_usage(cache_directory).free)
    excess_bytes = incoming_bytes - available_bytes
    for _, size_bytes, directory in sorted(entries):
        if excess_bytes <= 0:
            return
        if _remove_if_unpinned(directory):
            excess_bytes -= size_bytes


def _list_entries(cache_directory: Path) -> list[tuple[int, int, Path]]:
    """Return the time of last use, the size and the path of each entry and partial download."""
    entries = []
    for lock_file in cache_directory.glob(f"{ENTRY_PATTERN}.lock"):
        for directory in lock_file.with_suffix(""), lock_file.with_suffix(".draft"):
            with suppress(FileNotFoundError):  # Another process may be renaming or evicting it.
                size_bytes = sum(file.stat().st_size for file in directory.iterdir())
                entries.append((directory.stat().st_mtime_ns, size_bytes, directory))
    return entries


def _remove_if_unpinned(directory: Path) -> bool:
    with directory.with_suffix(".pin").open("a+") as pin:
        try:
            fcntl.flock(pin, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        temporary_directory = directory.with_suffix(".draft")
        with suppress(FileNotFoundError):
            # Rename first, so that an interrupted removal leaves no incomplete entry.
            directory.rename(temporary_directory)
        shutil.rmtree(temporary_directory, ignore_errors=True)
    return True
