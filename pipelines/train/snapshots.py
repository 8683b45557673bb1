"""The snapshots that an interrupted training stage resumes from: `step-N-ATTEMPT/rank-R.safetensors`.

After its tensor file, each rank writes `rank-R.json`, a commit record with the file's checksum and the world
size. A snapshot is complete when it has the records of all ranks.
"""

import json
import re
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from infra.storage.checksummed import read_checksummed_file, write_checksummed_file
from infra.storage.files import list_files, remove_directory, write_atomically
from prospect.errors import CorruptFileError
from prospect.files import hash_file

MAX_SNAPSHOT_COUNT = 2
"""The number of complete snapshots to retain. The older one is the fallback if the newer one is corrupt."""


@dataclass(frozen=True)
class Snapshot:
    """A complete snapshot of the weights and optimizer state after `step` updates."""

    step: int
    directory: Path
    checksums: dict[str, str | None]
    """The checksum of each rank's file, by file name. Release 0.1 stored none."""

    def verify_file(self, name: str, local_path: Path) -> None:
        """Raise `CorruptFileError` if `local_path`, a copy of the file `name`, has the wrong checksum."""
        if self.checksums[name] not in (None, hash_file(local_path)):
            raise CorruptFileError(self.directory / name, "its checksum differs")


def list_complete_snapshots(parent_directory: Path) -> list[Snapshot]:
    """Return the complete snapshots in `parent_directory`, oldest first."""
    snapshots = (_read_snapshot(step, path) for step, path in list_snapshot_directories(parent_directory))
    return [snapshot for snapshot in snapshots if snapshot]


def write_snapshot(
    snapshot_directory: Path, rank: int, world_size: int, save: Callable[[Path], None], executor: Executor
) -> Future[None]:
    """Call `save` with a local path at which to write the file of `rank`.

    Return the future of a task on `executor` that hashes, uploads and commits the file.
    """
    path = snapshot_directory / f"rank-{rank}.safetensors"
    with ExitStack() as stack:
        temporary_path = stack.enter_context(write_atomically(path))
        save(temporary_path)
        return executor.submit(_publish_file, path, temporary_path, world_size, stack.pop_all())


def _publish_file(path: Path, temporary_path: Path, world_size: int, atomic_write: ExitStack) -> None:
    with atomic_write:
        record = {"ranks": world_size, "file": path.name, "checksum": hash_file(temporary_path)}
    write_checksummed_file(path.with_suffix(".json"), json.dumps(record).encode())
    _prune_snapshots(path.parent.parent)


def _prune_snapshots(parent_directory: Path) -> None:
    """Remove older snapshots, but only once `MAX_SNAPSHOT_COUNT` newer ones are complete."""
    retained = list_complete_snapshots(parent_directory)[-MAX_SNAPSHOT_COUNT:]
    if len(retained) < MAX_SNAPSHOT_COUNT:
        return
    retained_directories = [snapshot.directory for snapshot in retained]
    for step, directory in list_snapshot_directories(parent_directory):
        if step < retained[-1].step and directory not in retained_directories:
            remove_directory(directory)


def list_snapshot_directories(parent_directory: Path) -> list[tuple[int, Path]]:
    """Return the step and directory of every snapshot, complete or not, oldest first."""
    return sorted((int(re.findall(r"\d+", path.name)[0]), path) for path in parent_directory.glob("step-*"))


def _read_snapshot(step: int, directory: Path) -> Snapshot | None:
    """Return the snapshot in `directory`, or None if it is incomplete."""
    paths = {path.name: path for path in list_files(directory)}
    if "step" in paths:  # Release 0.1 wrote no commit records. Ray Train listed the complete snapshots.
        index_path = directory.with_name("checkpoint_manager_snapshot.json")
        is_complete = index_path.is_file() and f'"{directory.name}"'.encode() in index_path.read_bytes()
        return Snapshot(step, directory, dict.fromkeys(paths.keys() - {"step"})) if is_complete else None
    record_paths = [path for path in paths.values() if path.suffix == ".json"]
    try:
        records = [json.loads(read_checksummed_file(path)) for path in record_paths]
    except FileNotFoundError:  # Another rank is pruning this snapshot.
        return None
    checksums = {record["file"]: record["checksum"] for record in records if record["file"] in paths}
    if not records or len(checksums) != records[0]["ranks"]:
        return None
    return Snapshot(step, directory, checksums)
