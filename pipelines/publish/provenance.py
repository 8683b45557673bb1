"""Finds the datasets of a checkpoint and its ancestors, from the recipes in their manifests."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from pipelines.core.checkpoints import LICENCES_FILE
from pipelines.core.outputs import Output, locate_output
from pipelines.core.weights import HubRevisions
from pipelines.data.training_data import TRAINING_DATA_FILE, TrainingData
from pipelines.publish.components import NO_LICENCE_NEEDED, Component, Licences
from prospect.errors import ProspectError
from prospect.files import read_json

_MATTERPORT_DERIVED = "CC BY-NC-SA 3.0 US (non-commercial) and the Matterport3D Terms of Use"
PUBLIC_DATASETS = {
    "R2R": _MATTERPORT_DERIVED,
    "RxR": _MATTERPORT_DERIVED,
    "ScanQA": "CC BY-NC-SA 3.0 (non-commercial) and the terms of ScanNet",
}
"""The licences of the datasets that are recognised by a word in their name or path."""
SCAN_LICENCE = "the terms of use of Matterport3D or HM3D (non-commercial)"
UNRECORDED_DATA = Component(
    kind="training data", name="unrecorded", description="Data of which no record was found"
)


def trace_components(checkpoint_directory: Path) -> list[Component]:
    """Return the checkpoint's datasets, and what its own or an ancestor's `licences.json` lists."""
    components = [*_trace_checkpoint(checkpoint_directory), *_describe_scans(checkpoint_directory)]
    # An inherited row about scans may differ in its licence. The first is the publisher's.
    unique_components: dict[tuple[str, str, str], Component] = {}
    for component in components:
        unique_components.setdefault((component.kind, component.name, component.description), component)
    return list(unique_components.values())


def _trace_checkpoint(directory: Path) -> Iterator[Component]:
    if (directory / LICENCES_FILE).is_file():
        yield from read_json(directory / LICENCES_FILE, Licences).components
    elif directory.name == "best":
        yield from _trace_output(directory.parent)
    else:
        yield from _trace_output(directory.parents[1] if directory.parent.name == "exports" else directory)


def _trace_output(directory: Path) -> Iterator[Component]:
    output = Output.find_finished(directory)
    stage_name = directory.parent.name
    if output and stage_name in (output.manifest.recipe or {}).get("stages", {}):
        yield from _trace_input(output, stage_name)
    else:
        yield UNRECORDED_DATA


def _trace_input(output: Output, name: str) -> Iterator[Component]:
    """Yield the data behind `name`: a stage, an entry of `data` or a path in the recipe of `output`."""
    recipe: dict[str, Any] = output.manifest.recipe or {}
    stage = recipe["stages"].get(name)
    if name in recipe.get("data", {}):
        yield _describe_dataset(name, "Episodes", [recipe["data"][name]["episodes"]])
    elif stage is None:
        directory = None
        with suppress(ProspectError):
            directory = locate_output(name)
        yield from _trace_output(directory) if directory else [UNRECORDED_DATA]
    elif stage["kind"] == "generate":
        yield _describe_generated_episodes(name, stage)
    elif stage["kind"] == "import":
        yield _describe_dataset(name, "Imported trajectories", [stage["folder"]])
    elif stage["kind"] == "questions":
        yield _describe_dataset(name, "Questions and their media", _get_names(stage, "annotations"))
    else:
        if stage["kind"] in ("train", "rl") and stage.get("checkpoint"):
            yield from _trace_parent(output, name, stage["checkpoint"])
        for key in "episodes", "trajectories", "questions":
            for input_name in _get_names(stage, key):
                yield from _trace_input(output, input_name)


def _trace_parent(output: Output, stage_name: str, checkpoint: str) -> Iterator[Component]:
    """Yield the components of `checkpoint`, from which `stage_name` starts in the recipe of `output`."""
    parent_stage = checkpoint.removesuffix("/best")
    if parent_stage in (output.manifest.recipe or {})["stages"]:
        yield from _trace_input(output, parent_stage)
        return
    directory = None
    with suppress(ProspectError):
        directory = HubRevisions(output.directory.parents[1]).locate_checkpoint(checkpoint)
    is_same_stage = stage_name == output.directory.parent.name
    if not (directory and directory.exists()) and is_same_stage and output.manifest.parent:
        directory = locate_output(output.manifest.parent)  # `checkpoint` may be a relative path.
    for component in _trace_checkpoint(directory) if directory else [UNRECORDED_DATA]:
        if component.kind == "checkpoint":
            description = "A published checkpoint that training started from"
            yield Component(
                kind="earlier checkpoint", name="parent", description=description, licence=component.licence
            )
        else:
            yield component


def _get_names(stage: dict[str, Any], key: str) -> list[str]:
    names = stage.get(key) or []
    return [names] if isinstance(names, str) else names


def _describe_generated_episodes(name: str, stage: dict[str, Any]) -> Component:
    if stage.get("scenes"):
        return Component(kind="training data", name=name, description="Generated episodes in existing scenes")
    description = "Houses and episodes that PROSPECT generated"
    return Component(kind="training data", name=name, description=description, licence=NO_LICENCE_NEEDED)


def _describe_dataset(name: str, description: str, paths: list[str]) -> Component:
    """The last parts of `paths` help to recognise the dataset, but are not published."""
    texts = [name, *(part for path in paths for part in PurePath(path).parts[-3:])]
    words = re.findall(r"[a-z0-9]+", " ".join(texts).lower())
    for dataset, licence in PUBLIC_DATASETS.items():
        if dataset.lower() in words:
            description += f" of {dataset}, according to the file or dataset name"
            return Component(kind="training data", name=name, description=description, licence=licence)
    return Component(kind="training data", name=name, description=description)


def _describe_scans(checkpoint_directory: Path) -> Iterator[Component]:
    path = checkpoint_directory / TRAINING_DATA_FILE
    if path.is_file() and any(scene.scan_id for scene, _ in read_json(path, TrainingData).scenes):
        description = "Scans of Matterport3D or HM3D"
        yield Component(kind="training data", name="scans", description=description, licence=SCAN_LICENCE)
