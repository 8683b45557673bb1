"""Finds and records the outputs that a stage reads, so that `prospect gc` keeps them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from infra.storage.files import write_json
from infra.storage.paths import get_s3_path
from pipelines.config.stages.train import BEST_DIRECTORY
from pipelines.core.outputs import MANIFEST_FILE, STATUS_FILE, SUMMARY_FILE, OutputName, drop_superseded
from prospect.errors import ProspectError
from prospect.settings import hash_json

DEPENDENTS_DIRECTORY = ".dependents"
"""Has `STAGE/NAME/HASH.json`, an `ExternalDependency`, for each dependent in another root."""
NON_INPUT_SETTINGS = "kind", "control", "lighting", "published"
"""Settings whose values may equal a stage's name without referring to it."""


class Attempt(BaseModel):
    """The content of an unfinished output's `IN_PROGRESS_FILE`, which is empty up to 0.5.0."""

    inputs: list[str]
    """As in `Manifest`."""


class ExternalDependency(BaseModel):
    """The directories of an output and of its input, which is in another root."""

    output: str
    input: str


def iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings at any depth of the JSON `value`, without the keys of mappings."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_strings(item)


def list_possible_inputs(stage: dict[str, Any], stages: dict[str, dict[str, Any]]) -> list[str]:
    """Return every string by which `stage`, one of a recipe's `stages`, could name an input."""
    texts = list(iterate_strings([value for key, value in stage.items() if key not in NON_INPUT_SETTINGS]))
    if stage.get("kind") == "report" and not stage.get("results"):
        texts += (name for name in stages if stages[name].get("kind") in ("eval", "evals"))
    return list(dict.fromkeys(texts))


def find_outputs_at(path: Path) -> list[Path]:
    """Return the output that contains `path`, or the outputs of the stage whose directory it is."""
    path = resolve_symlinks(path)
    enclosing_outputs = [parent for parent in (path, *path.parents) if OutputName.from_text(parent.name)]
    if enclosing_outputs:
        return enclosing_outputs
    stage_directory = path.parent if path.name == BEST_DIRECTORY else path
    if not is_root(stage_directory.parent):
        return []
    return drop_superseded(manifest.parent for manifest in stage_directory.glob(f"*/{MANIFEST_FILE}"))


def record_inputs(input_directories: list[Path], output_directory: Path) -> list[str]:
    """Return `input_directories` as `Manifest.inputs`, and notify the other roots that hold some of them."""
    root = resolve_symlinks(output_directory.parent.parent)
    inputs = []
    for directory in input_directories:
        input_root = directory.parent.parent
        if resolve_symlinks(input_root) == root:
            inputs.append(get_output_key(directory))
            continue
        inputs.append(str(directory))
        dependency = ExternalDependency(output=str(output_directory), input=str(directory))
        record_directory = input_root / DEPENDENTS_DIRECTORY / get_output_key(directory)
        with suppress(ProspectError, OSError):  # The other root may be read-only.
            if is_root(input_root):
                write_json(record_directory / f"{hash_json(dependency.output)}.json", dependency.model_dump())
    return sorted(set(inputs))


def get_output_key(directory: Path | str) -> str:
    """Return `STAGE/NAME` for an output's `directory`, which stays valid if its root is moved."""
    return "/".join(str(directory).split("/")[-2:])


def is_root(directory: Path) -> bool:
    """Return whether a run has written its summary or its status to `directory`."""
    return any((directory / name).is_file() for name in (STATUS_FILE, SUMMARY_FILE))


def resolve_symlinks(path: Path) -> Path:
    """Return the canonical form of `path`, which need not exist."""
    return path if get_s3_path(path) else Path(os.path.realpath(path))
