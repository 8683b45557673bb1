"""`prospect logs`: reads the logs in a root, which a command may still be writing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from infra.cluster.log_file import LOG_DIRECTORY, select_tagged_lines
from infra.storage.files import list_files, translate_read_errors
from infra.storage.prefetching import map_io
from infra.storage.trees import list_directories
from pipelines.core.outputs import OutputName
from pipelines.orchestration.run_summary import read_summary
from pipelines.orchestration.status import require_root
from pipelines.orchestration.status_file import StoredStatus, read_status_file
from prospect.errors import InputError, suggest_name

_Selection = Mapping[str, list[str] | None]
"""The tags to select from each log file, by its name. None selects every line."""


def read_logs(root: Path, stage: str | None, tail: int | None = None) -> dict[str, Any]:
    """Return the log `files` that were read, their `lines`, and a `note` on the selection or None.

    Without `stage`, this reads the latest log. Otherwise it reads every attempt at that stage's current
    output. `stage` may also be a sweep's `VARIANT` or `VARIANT/STAGE`, or an output's `STAGE/NAME`.
    `tail` limits the result to that many last lines.
    """
    if tail is not None and tail < 1:
        raise InputError("--tail must be 1 or more.")
    require_root(root)
    directory = root / LOG_DIRECTORY
    paths = {path.name: path for path in list_files(directory) if path.suffix == ".log"}
    status = read_status_file(root)
    selection = dict.fromkeys(list(paths)[-1:]) if stage is None else _select_logs(root, stage, status)
    note = None
    if selection is None:
        tagged_names = {name for logs in status.logs.values() for name in logs}
        selection = dict.fromkeys(paths.keys() - tagged_names)
        note = "Release 0.5.0 or earlier ran this stage, so its lines cannot be told from the others."
    names = sorted(selection.keys() & paths.keys())
    contents = map_io(lambda name: _read_lines(paths[name], selection[name]), names, root)
    lines = [line for content in contents for line in content]
    if not lines:
        note = f"There is no log of {stage} in {directory}." if stage else f"There is no log in {directory}."
    return {"files": [str(paths[name]) for name in names], "lines": lines[-(tail or 0) :], "note": note}


def _select_logs(root: Path, stage: str, status: StoredStatus) -> _Selection | None:
    """Return None if the stage has an output for which no log was recorded."""
    records = [
        record for name, record in status.stages.items() if stage in (name, *name.rpartition("/")[::2])
    ]
    output_keys = [record.output for record in records if record.output]
    if stage in status.logs:
        output_keys.append(stage)
    elif not records:
        _require_unrecorded_stage(root, stage, list(status.stages))
        return None
    selection: dict[str, list[str]] = {}
    for key in output_keys:
        for name, tags in status.logs.get(key, {}).items():
            selection.setdefault(name, []).extend(tags)
    return None if not selection and any(record.reused for record in records) else selection


def _require_unrecorded_stage(root: Path, stage: str, recorded_names: list[str]) -> None:
    names = [*recorded_names, *read_summary(root).outputs]
    has_outputs = stage in list_directories(root) and any(
        map(OutputName.from_text, list_directories(root / stage))
    )
    if stage not in names and not has_outputs:
        advice = f" {suggest_name(stage, dict.fromkeys(names))}" if names else ""
        raise InputError(f"{root} has no stage {stage!r}.{advice}")


def _read_lines(path: Path, tags: list[str] | None) -> list[str]:
    with translate_read_errors(path):
        text = path.read_bytes().decode(errors="replace")
    lines = text.removesuffix("\n").split("\n") if text else []
    return lines if tags is None else select_tagged_lines(lines, tags)
