"""Deletes outputs so that an interruption never leaves one that looks finished, corrupt or resumable.

The files are first listed in a journal. Deleting an output's manifest then commits its deletion, which the
next command that locks the root completes.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from infra.storage.files import delete_files, write_json
from infra.storage.prefetching import map_io
from pipelines.core.outputs import IN_PROGRESS_FILE, MANIFEST_FILE, OutputName
from prospect.errors import InputError
from prospect.files import read_json

JOURNAL_FILE = ".deleting.json"
"""Maps the `STAGE/NAME` of each output that is being deleted to the relative paths of its files."""
MARKER_FILES = IN_PROGRESS_FILE, MANIFEST_FILE


def delete_outputs(root: Path, files: Mapping[str, Sequence[str]]) -> None:
    """Delete the `files` of each output, by `STAGE/NAME`. The caller holds the lock on `root`."""
    if not files:
        return
    write_json(root / JOURNAL_FILE, files)
    for marker in MARKER_FILES:
        delete_files(root, [f"{key}/{marker}" for key in files if marker in files[key]])
    _delete_remaining_files(root, files)


def complete_deletion(root: Path) -> None:
    """Complete an interrupted `delete_outputs`, if there is one. The caller holds the lock on `root`."""
    files = read_journal(root)
    if files:
        has_markers = map_io(lambda key: _has_marker(root / key), files, root)
        committed_keys = [key for key, has_marker in zip(files, has_markers, strict=True) if not has_marker]
        _delete_remaining_files(root, {key: files[key] for key in committed_keys})


def is_partly_deleted(directory: Path) -> bool:
    """Return whether the output `directory` holds only the remains of an interrupted deletion."""
    key = f"{directory.parent.name}/{directory.name}"
    return key in read_journal(directory.parent.parent) and not _has_marker(directory)


def read_journal(root: Path) -> dict[str, list[str]]:
    """Return the content of `JOURNAL_FILE`, which is empty unless a deletion is unfinished."""
    path = root / JOURNAL_FILE
    files: dict[str, list[str]] = read_json(path, dict[str, list[str]]) if path.is_file() else {}
    for key, names in files.items():
        paths = map(PurePosixPath, [key, *names])
        leaves_output = any(entry.is_absolute() or ".." in entry.parts for entry in paths)
        if leaves_output or not OutputName.from_text(key.partition("/")[2]):
            raise InputError(f"{path} lists files outside an output, under {key!r}. Delete that file.")
    return files


def _has_marker(directory: Path) -> bool:
    return any((directory / marker).is_file() for marker in MARKER_FILES)


def _delete_remaining_files(root: Path, files: Mapping[str, Sequence[str]]) -> None:
    paths = [f"{key}/{name}" for key, names in files.items() for name in names]
    delete_files(root, paths, remove_empty_directories=True)
    delete_files(root, [JOURNAL_FILE])
