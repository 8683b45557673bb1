"""Finds the `train` and `dagger` outputs behind results, and summarises them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.storage.paths import resolve_path
from pipelines.config.stages.train import BEST_DIRECTORY, EXPORTS_DIRECTORY
from pipelines.core.curves import read_curves
from pipelines.core.lineage import find_related_outputs
from pipelines.core.outputs import MANIFEST_FILE, Output
from pipelines.eval.names import shorten_paths
from pipelines.eval.report.sources import is_training_stage
from pipelines.eval.results import EvalResult
from prospect.errors import InputError

StageOutputs = dict[str, Output]
"""Outputs by their shortest distinct names, each after those that it was made from."""


def find_training_stages(results: Sequence[EvalResult], named_outputs: Sequence[Output] = ()) -> StageOutputs:
    """Return the `train` and `dagger` outputs that led to `results` and `named_outputs`, which are included.

    Outputs that have been deleted are omitted.
    """
    outputs: dict[Path, Output] = {}
    visited_directories = set()

    def add_with_ancestors(output: Output) -> None:
        if output.directory in visited_directories:
            return
        visited_directories.add(output.directory)
        for ancestor in _find_inputs(output):
            add_with_ancestors(ancestor)
        outputs[output.directory] = output

    results_by_checkpoint = {result.conditions.get("checkpoint"): result for result in results}
    checkpoints = [_find_checkpoint(result) for checksum, result in results_by_checkpoint.items() if checksum]
    for output in filter(None, [*checkpoints, *named_outputs]):
        add_with_ancestors(output)
    return dict(zip(shorten_paths(list(outputs)), outputs.values(), strict=True)) if outputs else {}


def _find_checkpoint(result: EvalResult) -> Output | None:
    output = _find_enclosing_output(result.checkpoint_directory)
    if output or not result.directory:
        return output
    # Up to 0.5.0, only a manifest has the checkpoint's path. An `evals` stage has one for all its results.
    directories = [result.directory]
    if result.directory.parent.name == "each":
        directories = [path.parent for path in result.directory.parent.parent.glob(f"*/{MANIFEST_FILE}")]
    evaluation = next(filter(None, map(_find_enclosing_output, directories)), None)
    return evaluation and _find_parent(
        evaluation, result.conditions["checkpoint"], _index_outputs(evaluation)
    )


def _find_inputs(output: Output) -> Iterator[Output]:
    """Yield the checkpoint that `output` started from or ran, and the DAgger data that it was trained on."""
    inputs = output.manifest.made_from
    related_outputs = _index_outputs(output)
    parent = _find_parent(output, inputs.get("checkpoint"), related_outputs)
    datasets = map(related_outputs.get, inputs.get("recordings", []))
    return filter(is_training_stage, filter(None, [parent, *datasets]))


def _index_outputs(output: Output) -> dict[str, Output]:
    """Return the outputs that `output` may have been made from, by checksum. Its own root has priority."""
    return {related.checksum: related for related in reversed(list(find_related_outputs(output)))}


def _find_parent(output: Output, checksum: str | None, related_outputs: dict[str, Output]) -> Output | None:
    """Return the training that wrote the checkpoint `checksum`, which is an input of `output`."""
    if checksum in related_outputs:
        return related_outputs[checksum]
    if not output.manifest.parent:
        return None
    stored_directory = _strip_inner_checkpoint(resolve_path(output.manifest.parent))
    moved_directory = output.directory.parent.parent / stored_directory.parent.name / stored_directory.name
    return _find_enclosing_output(stored_directory) or _find_enclosing_output(moved_directory)


def _strip_inner_checkpoint(directory: Path) -> Path:
    """Return the training's directory if `directory` is its `best` or one of its exports."""
    if directory.parent.name == EXPORTS_DIRECTORY:
        return directory.parent.parent
    return directory.parent if directory.name == BEST_DIRECTORY else directory


def _find_enclosing_output(directory: Path | None) -> Output | None:
    with suppress(InputError):  # Beside a copied checkpoint, the manifest may be another program's.
        return Output.find_finished(_strip_inner_checkpoint(directory)) if directory else None
    return None


def summarise_training(stages: StageOutputs) -> list[dict[str, Any]]:
    """Return each `train` stage's result, with the last value of each of its curves under `final`."""
    return [
        {
            "name": name,
            **output.manifest.result,
            "final": {metric: points[-1][1] for metric, points in read_curves(output.directory).items()},
        }
        for name, output in stages.items()
        if output.manifest.product == "checkpoint"
    ]


def summarise_dagger(stages: StageOutputs) -> list[dict[str, Any]]:
    """Return each `dagger` stage's result. Its `policy` is None if no proposals were stored."""
    entries = []
    for name, output in stages.items():
        if output.manifest.product == "trajectories":
            outcomes = dict(output.manifest.result["outcomes"])
            if "stopped" in outcomes:  # Its name up to 0.5.0.
                outcomes["stopped_by_expert"] = outcomes.pop("stopped")
            entries.append({"name": name, "policy": None, **output.manifest.result, "outcomes": outcomes})
    return entries
