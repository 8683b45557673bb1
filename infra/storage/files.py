"""Atomic writes and downloads, for local directories and `s3://` prefixes alike.

Both are typed as `Path`. An S3 path cannot be passed to `os` or to a library: call `download_cached` first.
"""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from infra.storage.download_cache import ensure_entry
from infra.storage.paths import get_s3_path
from infra.storage.prefetching import map_io
from prospect.errors import InputError, StorageError
from prospect.settings import hash_json

if TYPE_CHECKING:
    from infra.storage.s3 import S3Path

DELETE_BATCH_SIZE = 1000
"""S3's limit on the objects that one request deletes."""


def get_scratch_directory() -> Path:
    """Create and return this node's directory for downloads and pending uploads."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "prospect")
    directory = Path(os.environ.get("PROSPECT_SCRATCH") or default_directory).expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a local temporary path, whose file replaces `path` if the block succeeds."""
    local_directory = get_scratch_directory() if get_s3_path(path) else path.parent
    temporary_path = local_directory / f".{uuid.uuid4().hex}.draft"
    with translate_write_errors(path):
        try:
            temporary_path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            _publish_file(temporary_path, path)
        finally:
            with suppress(OSError):
                temporary_path.unlink()


def _sync_to_disk(file: Path) -> None:
    """Flush `file`, so that a power failure after a rename cannot leave the name without the content."""
    with file.open("rb") as stream:
        os.fsync(stream.fileno())


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert operating system errors in the block to a `StorageError` about writing `path`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        location = f"{path}, staged in {get_scratch_directory()}" if get_s3_path(path) else path
        raise StorageError(f"Cannot write {location}: {os.strerror(error.errno)}.") from None


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert operating system errors in the block to a `StorageError`.

    They do not mean `path` is corrupt.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise StorageError(f"Cannot read {path}: {os.strerror(error.errno)}.") from None


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    s3_path = get_s3_path(path)
    if s3_path:
        s3_path.put_bytes(content)
    else:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def write_json(path: Path, content: object) -> None:
    """Write `content` to `path` atomically, as indented JSON. NaN and infinity raise `ValueError`."""
    write_bytes(path, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


@contextmanager
def publish_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty local directory, whose files are moved into `directory` if the block succeeds."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        parent = get_scratch_directory() if get_s3_path(directory) else directory
        with tempfile.TemporaryDirectory(suffix=".draft", prefix=".", dir=parent) as name:
            staging_directory = Path(name)
            yield staging_directory
            files = (path for path in staging_directory.rglob("*") if path.is_file())
            # JSON files describe the others, so they are published last.
            for file in sorted(files, key=lambda path: path.suffix == ".json"):
                _publish_file(file, directory / file.relative_to(staging_directory))


def _publish_file(file: Path, destination: Path) -> None:
    s3_path = get_s3_path(destination)
    if s3_path:
        s3_path.upload_file(file)
    else:
        destination.parent.mkdir(parents=True, exist_ok=True)
        _sync_to_disk(file)
        file.replace(destination)


def list_files(directory: Path) -> list[Path]:
    """Return the sorted files directly in `directory`, or an empty list if it does not exist."""
    prefix = get_s3_path(directory)
    if prefix:
        return [directory / name for name, status in sorted(prefix.list_objects().items()) if status]
    return sorted(path for path in directory.glob("*") if path.is_file())


def download_cached(path: Path, *sibling_paths: Path) -> Path:
    """Return a local copy of the file `path`, or of the files directly in the directory `path`.

    `sibling_paths` are downloaded next to a file. A node downloads each version once, unless `download_cache`
    has evicted it. A local `path` is returned unchanged.
    """
    if not get_s3_path(path):
        return path
    is_file = path.is_file()
    files = [path, *sibling_paths] if is_file else list_files(path)
    if not files:
        raise InputError(f"{path} does not exist. Check the path.")

    def download_files(directory: Path) -> None:
        for file in files:
            cast("S3Path", file).download_file(directory / file.name)

    versions = [(str(file), file.stat()) for file in files]
    cache_entry = get_scratch_directory() / hash_json(versions)
    with translate_write_errors(cache_entry):
        ensure_entry(cache_entry, sum(status.st_size for _, status in versions), download_files)
    return cache_entry / path.name if is_file else cache_entry


def remove_directory(directory: Path) -> None:
    """Delete `directory` recursively, if it exists."""
    if get_s3_path(directory):
        list(map_io(lambda path: path.unlink(), directory.rglob("*"), directory))
    else:
        shutil.rmtree(directory, ignore_errors=True)


def delete_files(directory: Path, names: Sequence[str], remove_empty_directories: bool = False) -> None:
    """Delete those files of `directory` that exist among the relative paths `names`.

    `remove_empty_directories` also removes their parents below `directory` that are left empty.
    """
    if prefix := get_s3_path(directory):
        starts = range(0, len(names), DELETE_BATCH_SIZE)
        batches = (names[start : start + DELETE_BATCH_SIZE] for start in starts)
        list(map_io(prefix.delete_objects, batches, directory))
        return
    with translate_write_errors(directory):
        for name in names:
            (directory / name).unlink(missing_ok=True)
    if remove_empty_directories:
        direct_parents = {Path(name).parent for name in names}
        parents = {parent for path in direct_parents for parent in (path, *path.parents)} - {Path()}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):
                (directory / parent).rmdir()
