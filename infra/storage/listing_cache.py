"""Cached listings of millions of small files. Paths are strings, because pathlib is too slow for so many."""

import collections
import functools
import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infra.storage.lazy import spill_to_disk
from infra.storage.paths import S3, get_s3_path, parse_path

if TYPE_CHECKING:
    from infra.storage.s3 import ObjectStatus, S3Path

DirectoryListing = dict[str, "ObjectStatus | None"]
"""The entries of a directory on S3 by name. A subdirectory has no status."""


class ListingCache:
    """Lists each directory on S3 once, in place of a request for each file. Local paths are not cached."""

    def __init__(self, root: Path | None = None) -> None:
        """With a `root` on S3, every path must be under it, and subdirectories are not reported.

        One recursive listing then serves all directories, at one request for 1,000 objects.
        """
        prefix = root and get_s3_path(root)
        self._get_listing = (
            _RecursiveListing(prefix).get_files if prefix else functools.cache(_list_directory)
        )

    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, or an empty list if it does not exist."""
        if directory.startswith(S3):
            return list(self._get_listing(directory))
        return os.listdir(directory) if os.path.isdir(directory) else []  # noqa: PTH112, PTH208

    def exists(self, path: str) -> bool:
        """Return whether the file or directory `path` exists."""
        if not path.startswith(S3):
            return os.path.exists(path)  # noqa: PTH110
        directory, _, name = path.rpartition("/")
        return name in self._get_listing(directory)

    def get_version(self, path: str) -> Any:
        """Return metadata that changes when the file `path`, or any file under it, does. Reads no content."""
        if path.startswith(S3):
            directory, _, name = path.rpartition("/")
            object_status = self._get_listing(directory)[name]
            if object_status:
                return object_status.st_size, object_status.st_ino
        else:
            file_status = os.stat(path)  # noqa: PTH116
            if not stat.S_ISDIR(file_status.st_mode):
                return file_status.st_size, file_status.st_mtime_ns
        return {name: self.get_version(f"{path}/{name}") for name in self.list_names(path)}


def _list_directory(directory: str) -> DirectoryListing:
    return parse_path(directory).list_objects()  # type: ignore[attr-defined]


class _RecursiveListing:
    """The files under a prefix by directory. They are kept in a temporary file, not in memory."""

    def __init__(self, prefix: "S3Path") -> None:
        self._prefix = prefix
        self._group_indices: dict[str, list[int]] = collections.defaultdict(list)
        self.get_files = functools.lru_cache(64)(self._read_files)

    @functools.cached_property
    def _groups(self) -> Sequence[DirectoryListing]:
        """The listing, requested on first use. Computing it fills `_group_indices`."""
        return spill_to_disk(self._group_files())

    def _group_files(self) -> Iterator[DirectoryListing]:
        """Keys arrive sorted, so a subdirectory can split its parent's files into several groups."""
        entries = self._prefix.iterate_objects(recursive=True)
        groups = itertools.groupby(entries, lambda entry: entry[0].rpartition("/")[0])
        for index, (directory, group) in enumerate(groups):
            self._group_indices[str(self._prefix / directory)].append(index)
            yield {key.rpartition("/")[2]: status for key, status in group}

    def _read_files(self, directory: str) -> DirectoryListing:
        groups = self._groups
        indices = self._group_indices.get(str(parse_path(directory)), [])
        return {name: status for index in indices for name, status in groups[index].items()}
