"""A root's `summary.json`: the latest output of every stage that any command has run there."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from infra.storage.files import write_json
from pipelines.config.stages.train import strip_best_suffix
from pipelines.core.dependencies import get_output_key, iterate_strings
from pipelines.core.outputs import SUMMARY_FILE, Output
from prospect.errors import InputError
from prospect.files import read_json

logger = logging.getLogger(__name__)

INPUT_SETTINGS = "checkpoint", "checkpoints", "episodes", "trajectories", "questions", "results", "validation"
"""The settings by which a stage names other stages."""


class StoredSummary(BaseModel):
    """The content of `summary.json`."""

    model_config = ConfigDict(extra="allow")

    checkpoint: str | None = None
    seconds: dict[str, float] = {}
    evals: dict[str, Any] = {}
    outputs: dict[str, str] = {}
    out_of_date: list[str] = []


def build_summary(outputs: Mapping[str, Output]) -> dict[str, Any]:
    """Return the summary of `outputs`, which are keyed by stage name in recipe order."""
    checkpoints = [
        str(output.directory) for output in outputs.values() if output.manifest.product == "checkpoint"
    ]
    return {
        "checkpoint": checkpoints[-1] if checkpoints else None,
        "seconds": {name: output.manifest.seconds for name, output in outputs.items()},
        "evals": {
            name: output.manifest.result
            for name, output in outputs.items()
            if output.manifest.product == "results"
        },
        "outputs": {name: str(output.directory) for name, output in outputs.items()},
    }


def update_summary(root: Path, summary: dict[str, Any], stage_names: Collection[str]) -> dict[str, Any]:
    """Merge the stored summary's other stages into `summary`, then write and return the result.

    `stage_names` are all the stages of the command's recipes. A stage that `summary` lacks has no output
    for its current settings, so its stored entry is out of date. So is every output that depends on such
    a stage, or on an output that `summary` replaces.
    """
    stored = read_summary(root)
    stored_directories = {name: _resolve_directory(root, text) for name, text in stored.outputs.items()}
    retained = _load_outputs(
        {name: path for name, path in stored_directories.items() if name not in summary["outputs"]}
    )
    changed = {name for name in retained if name in stage_names or name in stored.out_of_date}
    changed |= {
        name
        for name, directory in stored_directories.items()
        if summary["outputs"].get(name, str(directory)) != str(directory)
    }
    changed = _add_dependents(changed, retained, stored_directories)

    merged = dict(summary)
    retained_summary = build_summary(retained)
    order = list(stored.outputs | summary["outputs"] if retained else summary["outputs"])
    for key in "seconds", "evals", "outputs":
        entries = retained_summary[key] | summary[key]
        merged[key] = {name: entries[name] for name in order if name in entries}
    if stored.checkpoint and not summary["checkpoint"]:
        directory = _resolve_directory(root, stored.checkpoint)
        if any(retained[name].directory == directory for name in retained.keys() - changed):
            merged["checkpoint"] = str(directory)
    merged["out_of_date"] = [name for name in retained if name in changed]
    merged |= {key: value for key, value in (stored.model_extra or {}).items() if key not in merged}
    write_json(root / SUMMARY_FILE, merged)
    return merged


def _add_dependents(
    names: set[str], outputs: Mapping[str, Output], directories: Mapping[str, Path]
) -> set[str]:
    """Return `names` plus the keys of the `outputs` that depend on them, directly or indirectly."""
    dependents = {
        name
        for name, output in outputs.items()
        if name not in names and _find_inputs(name, output, directories) & names
    }
    return _add_dependents(names | dependents, outputs, directories) if dependents else names


def read_summary(root: Path, is_strict: bool = False) -> StoredSummary:
    """Return the summary of `root`. A corrupt one counts as empty, or raises `InputError` if `is_strict`."""
    if (root / SUMMARY_FILE).is_file():
        try:
            return read_json(root / SUMMARY_FILE, StoredSummary)
        except InputError as error:
            if is_strict:
                raise
            logger.warning("%s\nIts entries are ignored.", error)
    return StoredSummary()


def _resolve_directory(root: Path, stored_path: str) -> Path:
    """Rebase `stored_path` on `root`, which may have moved since the path was stored."""
    return root / get_output_key(stored_path)


def _load_outputs(directories: Mapping[str, Path]) -> dict[str, Output]:
    """Load the finished outputs in `directories`, omitting those that have been deleted."""
    outputs = {}
    for name, directory in directories.items():
        with suppress(InputError):
            if output := Output.find_finished(directory):
                outputs[name] = output
    return outputs


def _find_inputs(name: str, output: Output, directories: Mapping[str, Path]) -> set[str]:
    """Return the keys of `directories` that are inputs of `output`, whether by stage name or by path."""
    stage_name = output.directory.parent.name
    sweep_prefix = name.removesuffix(stage_name)
    stages = (output.manifest.recipe or {}).get("stages", {})
    stage = stages.get(stage_name, {})
    references = [output.manifest.parent, *iterate_strings([stage.get(key) for key in INPUT_SETTINGS])]
    if output.manifest.product == "report" and not stage.get("results"):
        references += [other for other in stages if stages[other].get("kind") in ("eval", "evals")]
    texts = [strip_best_suffix(reference) for reference in references if reference]
    by_name = {sweep_prefix + text for text in texts}
    by_path = {
        key
        for key, directory in directories.items()
        for text in texts
        if text == str(directory.parent) or _resolve_directory(directory.parent.parent, text) == directory
    }
    return by_name | by_path
