"""Selects the cache directories whose latents the current code would reproduce.

A directory's name covers the teachers' settings and weights, but not their code. So it also holds a probe:
the latents of fixed frames. A directory without one is checked against the latents that it holds. A marker
file records each successful check, so the teachers are loaded only after the code has changed.
"""

import functools
import importlib.metadata
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from infra.storage.files import list_files, write_bytes
from infra.storage.sequences import SequenceStore
from model.config import ModelConfig
from pipelines.core.context import RunContext
from pipelines.core.outputs import Output
from pipelines.core.source import hash_source
from pipelines.core.weights import download_weights
from pipelines.data.frame_datasets import FrameDataset
from prospect.errors import InputError, StorageError
from prospect.settings import hash_json

if TYPE_CHECKING:
    from pipelines.teacher_cache.probe import TeacherProbe

PROBE_FILE = "probe.safetensors"
SOURCES = ("model/**/*.py", "pipelines/teacher_cache/latents.py")
LIBRARIES = "torch", "transformers"

_check_results: dict[Path, bool] = {}
"""The results of this process's checks, by marker path."""
_CHECK_LOCK = threading.Lock()
"""The runs of a sweep resolve directories from several threads."""


def resolve_cache_directories(
    context: RunContext, model: ModelConfig, outputs: Sequence[Output]
) -> list[Path]:
    """Return the directory to write the latents of `outputs` to, followed by the shared ones to read.

    Raises `InputError` if other teacher code filled a directory, unless the policy is `--stale redo` or an
    earlier run has started a replacement, which is a sibling directory. Writes nothing.
    """
    base_directory, *shared_base_directories = context.get_cache_directories(model.hash_teacher_identity())
    verifier = _Verifier(context, model, outputs)
    directory = verifier.find_current_directory(base_directory)
    shared_directories = {path: verifier.find_current_directory(path) for path in shared_base_directories}
    if directory is None:
        current_directories = {base_directory: None, **shared_directories}
        stale_directories = [
            path for path, current in current_directories.items() if not current and _list_directories(path)
        ]
        if stale_directories and context.reuse_policy.stale != "redo":
            raise InputError(
                f"The teachers' code has changed, and no longer gives the latents in {stale_directories[0]}. "
                "Restore the code, or run a `cache` stage with --stale redo to compute new ones beside them."
            )
        directory = base_directory
        if base_directory in stale_directories:
            directory = base_directory.with_name(f"{base_directory.name}-{_get_code_digest(model)}")
    return [directory, *filter(None, shared_directories.values())]


def write_probe(model: ModelConfig, directory: Path, device: str) -> None:
    """Store the probe of the teachers of `model` in `directory`, which they are about to fill."""
    from pipelines.teacher_cache.probe import TeacherProbe  # This imports torch.

    TeacherProbe.load(model, device).write(directory / PROBE_FILE)
    write_bytes(_get_marker_path(model, directory), b"")


def save_markers(cache: Path) -> None:
    """Record the successful checks of the directories in `cache`, so that later commands skip them."""
    for path, has_passed in _check_results.copy().items():
        if has_passed and path.parent.parent == cache and not path.is_file():
            with suppress(StorageError):  # A complete cache may be read-only.
                write_bytes(path, b"")


def is_empty(directory: Path) -> bool:
    """Whether `directory` has neither a probe nor latents. It need not exist."""
    return not any(path.suffix in (".safetensors", ".parquet") for path in list_files(directory))


class _Verifier:
    """Checks directories on the driver's CPU. It loads the teachers at most once."""

    def __init__(self, context: RunContext, model: ModelConfig, outputs: Sequence[Output]) -> None:
        self._context = context
        self._model = model
        self._outputs = outputs

    def find_current_directory(self, base_directory: Path) -> Path | None:
        """Return `base_directory` or its replacement that matches the current teachers, or else None."""
        probe_paths = {directory: _find_probe(directory) for directory in _list_directories(base_directory)}
        for directory in probe_paths:
            if _get_marker_path(self._model, directory).is_file():
                return directory
        # Probes come first, because a directory without one passes if it has none of these recordings.
        for directory, path in probe_paths.items():
            if path and self._matches_probe(path):
                return directory
        for directory, path in probe_paths.items():
            if not path and all(self._matches_latents(directory, output) for output in self._outputs):
                return directory
        return None

    def _matches_probe(self, path: Path) -> bool:
        return _check_once(
            _get_marker_path(self._model, path.parent), lambda: self._probe.matches_probe(path)
        )

    def _matches_latents(self, directory: Path, output: Output) -> bool:
        """Each output is sampled separately, because different code may have cached each."""
        marker_path = _get_marker_path(self._model, directory, output.checksum)
        if marker_path.is_file():
            return True
        dataset = FrameDataset.open([output.directory])
        index = SequenceStore(directory).index
        sequence = next((sequence for sequence in dataset.iterate_lengths() if sequence[0] in index), None)
        if sequence is None:
            return True
        return _check_once(marker_path, lambda: self._probe.matches_latents(directory, dataset, *sequence))

    @functools.cached_property
    def _probe(self) -> "TeacherProbe":
        from pipelines.teacher_cache.probe import TeacherProbe  # This imports torch.

        try:
            return TeacherProbe.load(download_weights(self._context.resolve_weights(self._model)))
        except InputError as error:
            raise InputError(f"Checking the teacher cache needs the teachers' weights. {error}") from None


def _check_once(marker_path: Path, check: Callable[[], bool]) -> bool:
    with _CHECK_LOCK:
        if marker_path not in _check_results:
            _check_results[marker_path] = check()
        return _check_results[marker_path]


def _list_directories(base_directory: Path) -> list[Path]:
    """Return `base_directory` and its replacements, without the empty ones."""
    return [
        path for path in sorted(base_directory.parent.glob(f"{base_directory.name}*")) if not is_empty(path)
    ]


def _find_probe(directory: Path) -> Path | None:
    return min(directory.glob("probe.*.safetensors"), default=None)


def _get_marker_path(model: ModelConfig, directory: Path, *recordings_checksum: str) -> Path:
    return directory / "-".join(["verified", _get_code_digest(model), *recordings_checksum])


def _get_code_digest(model: ModelConfig) -> str:
    source_digest = hash_source(SOURCES, model.list_plugin_modules())
    return hash_json(source_digest, *map(importlib.metadata.version, LIBRARIES))[:8]
