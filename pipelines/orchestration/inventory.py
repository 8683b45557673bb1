"""Lists a root's outputs with their files and manifests, in few storage requests."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from infra.storage.files import write_bytes
from infra.storage.paths import get_s3_path
from infra.storage.prefetching import map_io
from infra.storage.trees import FileEntry, list_directories, list_tree
from pipelines.core.outputs import MANIFEST_FILE, Manifest, OutputName
from prospect.errors import StorageError

logger = logging.getLogger(__name__)

INDEX_FILE = ".manifests.json"
"""On S3, a cache of each output's manifest with its ETag, which replaces one request per output."""

_Index = dict[str, tuple[str, Manifest]]


@dataclass
class StoredOutput:
    """The directory of a finished or unfinished output."""

    stage: str
    name: str
    files: dict[str, FileEntry]
    """By path relative to the directory. A symbolic link in place of the directory has the path ""."""
    manifest: Manifest | None = None
    """None if it is missing or unreadable. Otherwise its `finished_at` is set."""

    @property
    def key(self) -> str:
        """The directory, relative to the root."""
        return f"{self.stage}/{self.name}"

    @property
    def size(self) -> int:
        """The total bytes of its files."""
        return sum(file.size for file in self.files.values())

    @property
    def time(self) -> datetime:
        """When it finished or, without a manifest, when it was last written to."""
        if self.manifest and self.manifest.finished_at:
            return self.manifest.finished_at
        return datetime.fromtimestamp(max(file.modified_time for file in self.files.values()), UTC)


def scan_root(root: Path) -> dict[str, StoredOutput]:
    """Return the outputs under `root` by `STAGE/NAME`. Directories with other names are ignored."""
    stage_outputs = map_io(lambda stage: _scan_stage(root, stage), list_directories(root), root)
    outputs = {output.key: output for group in stage_outputs for output in group}
    finished_outputs = [output for output in outputs.values() if MANIFEST_FILE in output.files]
    index = _read_index(root)

    def load_manifest(output: StoredOutput) -> None:
        file = output.files[MANIFEST_FILE]
        version, manifest = index.get(output.key, (None, None))
        with suppress(ValidationError, OSError):
            if manifest is None or version != file.version:
                manifest = Manifest.model_validate_json((root / output.key / MANIFEST_FILE).read_bytes())
            manifest.finished_at = manifest.finished_at or datetime.fromtimestamp(file.modified_time, UTC)
            output.manifest = manifest

    list(map_io(load_manifest, finished_outputs, root))
    return outputs


def update_index(root: Path, outputs: dict[str, StoredOutput] | None = None) -> None:
    """On S3, cache the manifests of `outputs`, by default all. The caller holds the lock on `root`."""
    if not get_s3_path(root):
        return
    try:
        index = {
            key: [output.files[MANIFEST_FILE].version, output.manifest.model_dump(mode="json")]
            for key, output in (scan_root(root) if outputs is None else outputs).items()
            if output.manifest
        }
        write_bytes(root / INDEX_FILE, json.dumps(index, separators=(",", ":")).encode())
    except StorageError as error:
        logger.warning("warning: the cache of manifests was not updated. %s", error)


def _read_index(root: Path) -> _Index:
    if get_s3_path(root):
        with suppress(FileNotFoundError, ValidationError):
            return TypeAdapter(_Index).validate_json((root / INDEX_FILE).read_bytes())
    return {}


def _scan_stage(root: Path, stage: str) -> list[StoredOutput]:
    names = set(filter(OutputName.from_text, list_directories(root / stage)))
    if not names:  # The teacher cache or a user's data may have millions of files.
        return []
    files: dict[str, dict[str, FileEntry]] = {}
    for path, file in list_tree(root / stage).items():
        name, _, relative_path = path.partition("/")
        if name in names:
            files.setdefault(name, {})[relative_path] = file
    return [StoredOutput(stage, name, files[name]) for name in sorted(files)]
