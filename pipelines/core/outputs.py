"""A stage's output: a directory named by its fingerprint, which is finished once its manifest is written."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from infra.storage.files import list_files, translate_read_errors, write_json
from infra.storage.paths import resolve_path
from infra.storage.trees import list_tree
from model.card import CHECKPOINT_FILES
from pipelines.config.stages.train import BEST_DIRECTORY
from pipelines.core.manifest import MANIFEST_FILE, Manifest, Product
from pipelines.core.output_listing import format_outputs
from prospect.errors import CorruptFileError, InputError
from prospect.files import hash_file, read_json
from prospect.settings import hash_json

SUMMARY_FILE = "summary.json"
"""The file that lists the outputs and results of a root."""
STATUS_FILE = "status.json"
"""The file that has the state of a root's latest command and of its stages."""
SCRATCH_DIRECTORY = "unfinished"
"""Holds the state that an interrupted stage resumes from. It is deleted after the manifest is written."""
IN_PROGRESS_FILE = ".in-progress"
"""Marks a directory that a stage is writing, to tell it from a finished output that has lost its manifest."""
CORRUPT_SUFFIX = ".damaged"
"""Suffix of a quarantined file, which counts as missing. Up to 0.4.0, finished outputs had them too."""

OUTPUT_FILES: dict[Product, tuple[str, ...]] = {
    "episodes": ("episodes.json.gz", "episodes_gt.json.gz"),
    "trajectories": ("trajectories.parquet",),
    "questions": ("questions.parquet",),
    "latents": (),
    "checkpoint": (*CHECKPOINT_FILES, "training_data.json"),
    "results": ("results.parquet", "probabilities.parquet", "evaluation.json", "evaluations.json"),
    "report": ("report.html", "tables.csv", "tables.md", "tables.tex"),
}
"""The top-level files that a stage may write. Others, such as a README.md, are not hashed or verified."""
OUTPUT_DIRECTORIES = "frames", "scenes"


class OutputName(NamedTuple):
    """The name of an output's directory: FINGERPRINT[-SOURCE][.VERSION]."""

    fingerprint: str
    source: str | None = None
    version: int = 1
    """Incremented by `--remake`. The highest version supersedes the others."""

    @staticmethod
    def from_text(text: str) -> "OutputName | None":
        """Returns None if `text` is not the name of an output."""
        match = re.fullmatch(r"([0-9a-f]{12})(?:-([0-9a-f]{8}))?(?:\.([2-9]|[1-9][0-9]+))?", text)
        return OutputName(match[1], match[2], int(match[3] or 1)) if match else None

    def __str__(self) -> str:
        source_suffix = f"-{self.source}" if self.source else ""
        version_suffix = f".{self.version}" if self.version > 1 else ""
        return self.fingerprint + source_suffix + version_suffix


@dataclass(frozen=True)
class Output:
    """A finished output: its directory and its manifest."""

    directory: Path
    manifest: Manifest

    @property
    def checksum(self) -> str:
        """A digest of the checksums in the manifest, for the fingerprints of later stages."""
        return hash_json(self.manifest.files)

    def verify_checksums(self) -> None:
        """Raises `CorruptFileError` if one of its top-level files is missing or has changed."""
        for name, expected_checksum in self.manifest.files.items():
            if name not in OUTPUT_FILES[self.manifest.product]:
                continue
            path = self.directory / name
            with translate_read_errors(path):
                if not path.is_file():
                    raise _build_missing_file_error(path)
                if hash_file(path) != expected_checksum:
                    raise CorruptFileError(path, "its checksum is not the one in the manifest")

    def verify_nested_files(self) -> None:
        """Raises `CorruptFileError` if a file is missing from a subdirectory. No file is read."""
        actual_paths = set(list_nested_files(self.directory))
        quarantined_paths = {path.removesuffix(CORRUPT_SUFFIX) for path in actual_paths}
        missing_paths = {*self.manifest.nested_files, *quarantined_paths} - actual_paths
        if missing_paths:
            raise _build_missing_file_error(self.directory / min(missing_paths))

    def write_manifest(self) -> None:
        """Write the manifest atomically, which marks the output as finished."""
        write_json(self.directory / MANIFEST_FILE, self.manifest.model_dump(mode="json"))

    @staticmethod
    def find_finished(directory: Path) -> "Output | None":
        """Return the output in `directory`, or None if it has no manifest."""
        path = directory / MANIFEST_FILE
        return Output(directory, read_json(path, Manifest)) if path.is_file() else None


def _build_missing_file_error(path: Path) -> CorruptFileError:
    quarantined_path = path.with_name(path.name + CORRUPT_SUFFIX)
    cause = f"it was renamed to {quarantined_path.name}" if quarantined_path.is_file() else "it is missing"
    return CorruptFileError(path, cause)


def hash_files(directory: Path, product: Product | None = None) -> dict[str, str]:
    """Return the SHA-256 by name of `product`'s files in `directory` or, if None, of all visible files."""
    paths = (
        path
        for path in list_files(directory)
        if path.name != MANIFEST_FILE and path.name[0] != "." and path.suffix != CORRUPT_SUFFIX
    )
    return {path.name: hash_file(path) for path in paths if not product or path.name in OUTPUT_FILES[product]}


def list_nested_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of the visible files in the `OUTPUT_DIRECTORIES` of `directory`."""
    paths = (path for name in OUTPUT_DIRECTORIES for path in (directory / name).rglob("[!.]*.*"))
    return sorted(str(path.relative_to(directory)) for path in paths)


def list_other_files(directory: Path, product: Product) -> list[str]:
    """Return the sorted relative paths of the files in `directory` that a manifest lists nowhere else."""
    excluded_names = {*OUTPUT_FILES[product], *OUTPUT_DIRECTORIES, SCRATCH_DIRECTORY, IN_PROGRESS_FILE}
    return sorted(path for path in list_tree(directory) if path.partition("/")[0] not in excluded_names)


def drop_superseded(directories: Iterable[Path]) -> list[Path]:
    """Returns `directories` without those for which `--remake` has made a later version among them."""
    latest: dict[object, tuple[int, Path]] = {}
    for directory in directories:
        name = OutputName.from_text(directory.name) or OutputName(directory.name)
        key = directory.parent, name.fingerprint, name.source
        latest[key] = max(latest.get(key, (0, directory)), (name.version, directory))
    return [directory for _, directory in latest.values()]


def quarantine_file(path: Path) -> None:
    """Rename the corrupt file `path` with `CORRUPT_SUFFIX`, so that it is treated as missing."""
    path.rename(path.with_name(path.name + CORRUPT_SUFFIX))


def locate_output(text: str) -> Path:
    """Return the directory `text` or, if it is a stage's directory, the only output in it.

    `STAGE/best` is that output's best checkpoint. Raises `InputError` if the stage has several outputs.
    """
    directory = resolve_path(text)
    if directory.name == BEST_DIRECTORY and not directory.exists() and directory.parent.exists():
        best_directory = locate_output(str(directory.parent)) / BEST_DIRECTORY
        if not best_directory.exists():
            raise InputError(
                f"{directory.parent} has no best checkpoint. "
                "Only a finished `train` stage with `validation` has one."
            )
        return best_directory
    output_directories = drop_superseded(path.parent for path in sorted(directory.glob(f"*/{MANIFEST_FILE}")))
    if len(output_directories) > 1:
        raise InputError(f"{directory} holds several outputs. Name one:{format_outputs(output_directories)}")
    return output_directories[0] if output_directories else directory
