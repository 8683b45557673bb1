"""Lists directory trees with their files' metadata, locally or on S3."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from infra.storage.files import translate_read_errors
from infra.storage.paths import get_s3_path


class FileEntry(NamedTuple):
    """The metadata of a file, or of a symbolic link itself."""

    size: int
    modified_time: float
    version: str = ""
    """The ETag on S3."""
    is_symlink: bool = False


def list_directories(directory: Path) -> list[str]:
    """Return the sorted names of the subdirectories of `directory`, or none if it cannot be listed."""
    if prefix := get_s3_path(directory):
        return sorted(name for name, status in prefix.iterate_objects() if status is None)
    with suppress(FileNotFoundError, PermissionError), os.scandir(directory) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir())
    return []


def list_tree(directory: Path) -> dict[str, FileEntry]:
    """Return every file under `directory` by relative path. Symbolic links under it are not followed."""
    if prefix := get_s3_path(directory):
        objects = prefix.iterate_objects(recursive=True)
        return {name: FileEntry(*status) for name, status in objects if status}
    with translate_read_errors(directory):
        return dict(_iterate_local_files(str(directory), ""))


def _iterate_local_files(directory: str, prefix: str) -> Iterator[tuple[str, FileEntry]]:
    """A running stage may delete a file or a directory at any time."""
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _iterate_local_files(entry.path, f"{prefix}{entry.name}/")
                continue
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=False)
                yield prefix + entry.name, FileEntry(status.st_size, status.st_mtime, "", entry.is_symlink())
