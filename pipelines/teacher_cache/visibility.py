"""Checks that a node sees the driver's cache directory, and not another directory with the same path."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from infra.storage.paths import get_s3_path
from prospect.errors import InputError


@contextmanager
def create_sentinel(directory: Path) -> Iterator[Path | None]:
    """Yield a temporary file in `directory` or, if that does not exist yet, in its nearest ancestor.

    Falls back to `find_sentinel` for S3 and for a read-only directory.
    """
    with ExitStack() as stack:
        sentinel = None
        if not get_s3_path(directory):
            ancestor = next(path for path in (directory, *directory.parents) if os.access(path, os.F_OK))
            if os.access(ancestor, os.W_OK):
                temporary_file = stack.enter_context(tempfile.NamedTemporaryFile(dir=ancestor, prefix="."))
                sentinel = Path(temporary_file.name)
        yield sentinel or find_sentinel(directory)


def find_sentinel(directory: Path) -> Path | None:
    """Return a uniquely named file of latents in the cache `directory`. None for S3 or an empty cache."""
    return None if get_s3_path(directory) else next(directory.glob("*/*.parquet"), None)


def check_sentinel(directory: Path, sentinel: Path) -> None:
    """Runs on a node. Raises `InputError` if it cannot see `sentinel`, the driver's file for `directory`."""
    if not os.access(sentinel, os.F_OK):
        raise InputError(
            f"The teacher cache {directory} is not shared with the driver. `cache` (by default under --out) "
            "and `shared_caches` must be s3:// prefixes, or directories that every node mounts."
        )
