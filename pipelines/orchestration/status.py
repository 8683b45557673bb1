"""`prospect status`: the state of a root and of each of its stages. It reads without taking the lock."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.cluster.host import has_process_ended
from infra.cluster.log_file import LOG_DIRECTORY
from infra.storage.locking import LOCK_FILE, is_locked
from pipelines.core.deletion import read_journal
from pipelines.core.dependencies import get_output_key, is_root
from pipelines.core.output_listing import describe_manifests, format_iso_time
from pipelines.core.outputs import MANIFEST_FILE
from pipelines.orchestration.inventory import StoredOutput, scan_root
from pipelines.orchestration.run_summary import StoredSummary, read_summary
from pipelines.orchestration.status_file import StageRecord, State, StoredStatus, read_status_file
from prospect.errors import InputError


def require_root(root: Path) -> None:
    """Raise `InputError` unless a command has used `root` as its `--out`."""
    if not (is_root(root) or (root / LOCK_FILE).is_file() or scan_root(root)):
        problem = "is not the root of a run" if root.exists() else "does not exist"
        raise InputError(f"{root} {problem}. Name the --out of a command.")


def get_status(root: Path) -> dict[str, Any]:
    """Return the `state` of `root`, its latest `command`, its `stages` by name and their `outputs`."""
    require_root(root)
    stored_status, has_lock_owner = _read_live_status(root)
    summary = read_summary(root)
    deleted_keys = read_journal(root)
    outputs = {
        key: output for key, output in scan_root(root).items() if output.manifest or key not in deleted_keys
    }
    records = _infer_records(stored_status, summary, outputs, has_lock_owner) | stored_status.stages
    stages = {
        name: _describe_stage(root, records[name], outputs, stored_status)
        | {"out_of_date": name in summary.out_of_date and records[name].output == _get_key(summary, name)}
        for name in dict.fromkeys([*stored_status.stages, *records])
    }
    command = stored_status.command
    return {
        "root": str(root),
        "state": command.state if command else _infer_root_state(records, has_lock_owner),
        "command": command and command.model_dump(mode="json", exclude={"id", "process_namespace", "state"}),
        "stages": stages,
        "outputs": _describe_outputs(root, outputs, {record.output for record in records.values()}),
    }


def _get_key(summary: StoredSummary, name: str) -> str:
    return get_output_key(summary.outputs[name]) if name in summary.outputs else ""


def _read_live_status(root: Path) -> tuple[StoredStatus, bool]:
    """Return the status, in which a dead driver is `killed`, and whether the root is locked."""
    status = _read_status(root)
    has_lock_owner = is_locked(root)
    command = status.command
    if not command or command.state != "running":
        return status, has_lock_owner
    if not has_lock_owner or has_process_ended(command.pid, command.process_namespace):
        status = _read_status(root)  # The command may have ended, or another started, since the first read.
        if status.command and status.command.id == command.id:
            status.mark_killed()
    return status, has_lock_owner


def _read_status(root: Path) -> StoredStatus:
    with suppress(InputError):  # The states can also be inferred from the directories.
        return read_status_file(root)
    return StoredStatus()


def _infer_records(
    status: StoredStatus, summary: StoredSummary, outputs: Mapping[str, StoredOutput], has_lock_owner: bool
) -> dict[str, StageRecord]:
    """Return records of the stages that ran under release 0.5.0 or earlier, which wrote no status."""
    records = {
        name: StageRecord(state="finished", output=_get_key(summary, name)) for name in summary.outputs
    }
    recorded_stages = {name.rpartition("/")[2] for name in status.stages}
    summarized_stages = {name.rpartition("/")[2] for name in records}
    chronological_outputs = sorted(outputs.values(), key=lambda output: output.time)
    latest_outputs = {output.stage: output for output in chronological_outputs}
    for stage, output in latest_outputs.items():
        if stage in recorded_stages:
            continue
        if MANIFEST_FILE not in output.files:
            is_running = has_lock_owner and not status.command and output is chronological_outputs[-1]
            state: State = "running" if is_running else "interrupted"
            records[stage] = StageRecord(state=state, output=output.key, updated_at=output.time)
        elif stage not in summarized_stages:
            records[stage] = StageRecord(state="finished", output=output.key)
    return records


def _infer_root_state(records: Mapping[str, StageRecord], has_lock_owner: bool) -> State:
    if has_lock_owner:
        return "running"
    return "finished" if {record.state for record in records.values()} == {"finished"} else "interrupted"


def _describe_stage(
    root: Path, record: StageRecord, outputs: Mapping[str, StoredOutput], status: StoredStatus
) -> dict[str, Any]:
    output = outputs.get(record.output or "")
    manifest = output.manifest if output else None
    log_names = list(status.logs.get(record.output or "", {}))
    seconds = manifest.seconds if manifest else None
    if seconds is None and record.started_at and record.updated_at:
        seconds = round((record.updated_at - record.started_at).total_seconds(), 2)
    is_missing = record.state in ("finished", "incomplete") and not manifest
    progress = record.progress.model_dump() if record.progress else None
    if progress and record.state != "running":
        progress["seconds_remaining"] = None
    return {
        "state": "missing" if is_missing else record.state,
        "progress": progress,
        "error": "Its manifest is missing or unreadable." if is_missing else record.error,
        "summary": record.summary,
        "output": str(root / record.output) if record.output else None,
        "reused": record.reused,
        "seconds": seconds,
        "updated_at": format_iso_time(record.updated_at or (output.time if output else None)),
        "log": str(root / LOG_DIRECTORY / log_names[-1]) if log_names else None,
    }


def _describe_outputs(
    root: Path, outputs: Mapping[str, StoredOutput], current_keys: set[str | None]
) -> dict[str, list[dict[str, Any]]]:
    """Describe the outputs in each stage's directory, oldest first."""
    manifests: dict[str, dict[Path, Any]] = {}
    for output in outputs.values():
        manifests.setdefault(output.stage, {})[root / output.key] = output.manifest
    descriptions: dict[str, list[dict[str, Any]]] = {stage: [] for stage in manifests}
    for stage, stage_manifests in manifests.items():
        for description in describe_manifests(stage_manifests):
            key = get_output_key(description["directory"])
            descriptions[stage].append(
                {**description, "bytes": outputs[key].size, "current": key in current_keys}
            )
    return descriptions
