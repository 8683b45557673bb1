"""Decides which outputs `prospect gc` keeps, and why. Every other output is superseded."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from infra.storage.paths import get_s3_path, parse_path
from infra.storage.trees import list_tree
from pipelines.core.dependencies import (
    DEPENDENTS_DIRECTORY,
    ExternalDependency,
    get_output_key,
    resolve_symlinks,
)
from pipelines.core.outputs import (
    CORRUPT_SUFFIX,
    IN_PROGRESS_FILE,
    MANIFEST_FILE,
    OUTPUT_DIRECTORIES,
    OUTPUT_FILES,
    SCRATCH_DIRECTORY,
    SUMMARY_FILE,
    Manifest,
    OutputName,
)
from pipelines.orchestration.inventory import StoredOutput
from pipelines.orchestration.output_graph import OutputGraph, is_legacy_output
from pipelines.orchestration.run_summary import INPUT_SETTINGS, StoredSummary
from pipelines.orchestration.status_file import StoredStatus
from prospect.errors import InputError, ProspectError
from prospect.files import read_json

CURRENT_REASON = "it is current"
LEGACY_EXPORT_PATTERN = re.compile(r"exports/step-\d+/([^/]+)")


class RetentionPolicy:
    """The rules for the `outputs` of `root`, by `STAGE/NAME`, given its `summary` and `status`."""

    def __init__(
        self, root: Path, outputs: Mapping[str, StoredOutput], summary: StoredSummary, status: StoredStatus
    ) -> None:
        self._root = root
        self._outputs = outputs
        self._summary = summary
        self._status = status

    def find_kept_outputs(self) -> dict[str, str]:
        """Return the reason for each output that must be kept."""
        reasons = {key: self._find_reason(output) for key, output in self._outputs.items()}
        kept = {key: reason for key, reason in reasons.items() if reason}
        graph = OutputGraph(self._root, self._outputs, self._summary)
        # Finished outputs come first, so that a reason names a known dependency if there is one.
        queue = collections.deque(sorted(kept, key=lambda key: self._outputs[key].manifest is None))
        while queue:
            key = queue.popleft()
            inputs, is_known = graph.find_inputs(self._outputs[key])
            for input_key in sorted(inputs - kept.keys()):
                unknown_reason = f"{key} has no record of its inputs, and may depend on it"
                kept[input_key] = f"{key} depends on it" if is_known else unknown_reason
                queue.appendleft(input_key)
        return kept

    def _find_reason(self, output: StoredOutput) -> str | None:
        """Return why `output` is kept even if nothing in this root depends on it, or None."""
        manifest = output.manifest
        if "" in output.files or output.stage in self._symlinked_stages:
            return "it is behind a symbolic link"
        if manifest is None:
            if MANIFEST_FILE in output.files:
                return "its manifest is unreadable"
            return "it is unfinished, and its command can resume it"
        if output.key in self._current_keys:
            return CURRENT_REASON
        if output.key in self._recorded_keys:
            return "a command that did not finish used it"
        return (
            _find_foreign_content(output, manifest)
            or self._find_doubt(output, manifest)
            or self._link_reasons.get(output.key)
            or self._find_external_dependent(output)
        )

    def _find_doubt(self, output: StoredOutput, manifest: Manifest) -> str | None:
        """Return why no current output is known to replace `output`, or None if one does."""
        successors = self._successors.get(output.stage, [])
        if not successors:
            return f"the stage {output.stage} has no intact current output that replaces it"
        if is_legacy_output(output) and self._has_sweep:
            return "it may be a sweep variant's, which release 0.5.0 and earlier did not always record"
        origin = _get_single_stage_inputs(manifest)
        times = [time for successor_origin, time in successors if successor_origin == origin]
        if not times:
            return "a command on other inputs wrote the current output, which therefore does not replace it"
        if output.time > max(times):
            return "it is newer than the current output. Repeat the current output's command to supersede it"
        return None

    def _find_external_dependent(self, output: StoredOutput) -> str | None:
        for path in self._dependency_paths.get(output.key, []):
            try:
                dependency = read_json(path, ExternalDependency)
            except InputError:
                return f"{path} is unreadable, and may name an output that depends on it"
            if not self._is_obsolete(dependency, output):
                return f"{dependency.output} depends on it. If that is gone, delete {path}"
        return None

    def _is_obsolete(self, dependency: ExternalDependency, output: StoredOutput) -> bool:
        """Whether the dependent has been deleted, or reads the root of which this one is a copy."""
        dependent = parse_path(dependency.output)
        original = parse_path(dependency.input)
        is_local_root = not get_s3_path(self._root)
        with suppress(ProspectError, OSError):
            is_elsewhere = resolve_symlinks(original) != resolve_symlinks(self._root / output.key)
            if is_elsewhere and is_local_root and not get_s3_path(original) and original.is_dir():
                return not original.samefile(self._root / output.key)
            if not (is_local_root and get_s3_path(dependent)):  # A local root needs no S3 credentials.
                # A root that is not visible may be on another machine.
                return (dependent.parent.parent / SUMMARY_FILE).is_file() and not dependent.is_dir()
        return False

    @functools.cached_property
    def _confirmation_times(self) -> dict[str, datetime]:
        """When a command last wrote or reused each output that is current in the status."""
        records = [
            record for record in self._status.stages.values() if record.state in ("finished", "incomplete")
        ]
        return {record.output: record.updated_at for record in records if record.output and record.updated_at}

    @functools.cached_property
    def _current_keys(self) -> set[str]:
        directories = filter(None, [*self._summary.outputs.values(), self._summary.checkpoint])
        return {*map(get_output_key, directories), *self._confirmation_times}

    @functools.cached_property
    def _recorded_keys(self) -> set[str | None]:
        records = self._status.stages.values()
        return {key for record in records for key in (record.output, record.previous_output)}

    @functools.cached_property
    def _successors(self) -> dict[str, list[tuple[Any, datetime]]]:
        """For each stage, the single-stage inputs and the time of last use of its intact current outputs."""
        successors: dict[str, list[tuple[Any, datetime]]] = {}
        for key in self._current_keys & self._outputs.keys():
            output = self._outputs[key]
            manifest = output.manifest
            if manifest and output.files.keys() >= {*_list_top_level_files(manifest), *manifest.nested_files}:
                time = max(output.time, self._confirmation_times.get(key, output.time))
                successors.setdefault(output.stage, []).append((_get_single_stage_inputs(manifest), time))
        return successors

    @functools.cached_property
    def _has_sweep(self) -> bool:
        return any("/" in name for name in self._summary.outputs) or (self._root / "sweep.md").is_file()

    @functools.cached_property
    def _dependency_paths(self) -> dict[str, list[Path]]:
        directory = self._root / DEPENDENTS_DIRECTORY
        paths: dict[str, list[Path]] = {}
        for name in list_tree(directory):
            if name.endswith(".json"):
                paths.setdefault(name.rpartition("/")[0], []).append(directory / name)
        return paths

    @functools.cached_property
    def _symlinked_stages(self) -> set[str]:
        return {path.name for path in self._iterate_symlinks() if path.parent == self._root}

    @functools.cached_property
    def _link_reasons(self) -> dict[str, str]:
        """The outputs that a user's symbolic link in the root or in a stage's directory points into."""
        return {
            get_output_key(directory): f"the symbolic link {link} points to it"
            for link in self._iterate_symlinks()
            for directory in (resolve_symlinks(link), *resolve_symlinks(link).parents)
        }

    def _iterate_symlinks(self) -> Iterator[Path]:
        if not get_s3_path(self._root):
            stage_directories = {self._root / output.stage for output in self._outputs.values()}
            for directory in self._root, *stage_directories:
                yield from filter(Path.is_symlink, directory.iterdir())


def _get_single_stage_inputs(manifest: Manifest) -> Any:
    """Return the inputs as a command such as `prospect eval` named them, or None for a recipe's stage."""
    recipe = manifest.recipe or {}
    stages = list(recipe.get("stages", {}).values())
    if len(stages) != 1:
        return None
    inputs = {key: stages[0].get(key) for key in ("kind", "policy", "policies", *INPUT_SETTINGS)}
    return {key: value for key, value in inputs.items() if value}, recipe.get("data", {}).get("episodes")


def _list_top_level_files(manifest: Manifest) -> list[str]:
    """Up to 0.4.0, `manifest.files` could also include a user's files."""
    return [name for name in manifest.files if name in OUTPUT_FILES[manifest.product]]


def _find_foreign_content(output: StoredOutput, manifest: Manifest) -> str | None:
    """Return a reason if the directory of `output` is a copy, or holds something that no stage wrote."""
    name = OutputName.from_text(output.name)
    if name is None or name.fingerprint != manifest.fingerprint:
        return "its name does not match its manifest, so no command wrote it here"
    recorded_paths = {MANIFEST_FILE, IN_PROGRESS_FILE, *_list_top_level_files(manifest)}
    recorded_paths.update(manifest.nested_files, manifest.other_files)
    for path, file in output.files.items():
        is_stage_file = path.removesuffix(CORRUPT_SUFFIX) in recorded_paths or _is_unlisted_stage_file(
            path, manifest
        )
        if file.is_symlink or not is_stage_file:
            return f"it holds {path}, which its stage did not write"
    return None


def _is_unlisted_stage_file(path: str, manifest: Manifest) -> bool:
    """Whether `path` is a temporary file, or one that the release of `manifest` did not list."""
    directory, separator, _ = path.partition("/")
    if directory == SCRATCH_DIRECTORY or re.search(r"(^|/)\.[^/]+\.draft(/|$)", path):
        return True
    if manifest.inputs is not None:
        return False
    if export := LEGACY_EXPORT_PATTERN.fullmatch(path):
        return export[1] in OUTPUT_FILES["checkpoint"]
    is_nested = bool(separator) and directory in OUTPUT_DIRECTORIES and not manifest.nested_files
    return is_nested and path.endswith((".parquet", ".json", ".glb", ".navmesh"))
