"""`prospect gc`: deletes a root's superseded outputs."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from infra.storage.locking import is_locked, lock_output_directory
from pipelines.core.deletion import complete_deletion, delete_outputs, read_journal
from pipelines.core.output_listing import format_iso_time
from pipelines.core.outputs import IN_PROGRESS_FILE, MANIFEST_FILE
from pipelines.orchestration.inventory import StoredOutput, scan_root, update_index
from pipelines.orchestration.retention import RetentionPolicy
from pipelines.orchestration.run_summary import read_summary
from pipelines.orchestration.status import require_root
from pipelines.orchestration.status_file import read_status_file
from prospect.errors import InputError


def collect_garbage(root: Path, is_dry_run: bool) -> dict[str, Any]:
    """Delete the superseded outputs of `root`, or with `is_dry_run` write nothing.

    Returns those outputs as `freed`, their `freed_bytes`, and the `kept` outputs with the `reason` for each.
    Raises `InputError` if the summary or the status is unreadable, or if it would delete under a command.
    """
    require_root(root)
    is_in_use = is_locked(root)
    if is_in_use and not is_dry_run:
        raise InputError(f"A command is using {root}, and may read any of its outputs. Wait until it ends.")
    with nullcontext() if is_dry_run else lock_output_directory(root):
        summary = read_summary(root, is_strict=True)
        status = read_status_file(root)
        if not is_dry_run:
            complete_deletion(root)
        all_outputs = scan_root(root)
        remains = _find_remains(root, all_outputs)
        outputs = {key: output for key, output in all_outputs.items() if key not in remains}
        reasons = RetentionPolicy(root, outputs, summary, status).find_kept_outputs()
        if is_in_use:
            reasons = dict.fromkeys(outputs, "a command is using the root, and may reuse it") | reasons
        freed = [output for key, output in all_outputs.items() if key not in reasons]
        if not is_dry_run:
            delete_outputs(root, {output.key: list(output.files) for output in freed})
            update_index(root, {key: outputs[key] for key in reasons})
    return {
        "root": str(root),
        "dry_run": is_dry_run,
        "freed_bytes": sum(output.size for output in freed),
        "freed": [_describe_output(root, output) for output in freed],
        "kept": [_describe_output(root, outputs[key]) | {"reason": reasons[key]} for key in sorted(reasons)],
    }


def _find_remains(root: Path, outputs: dict[str, StoredOutput]) -> set[str]:
    """Return the outputs whose deletion an interrupted `gc` has committed."""
    keys = read_journal(root).keys() & outputs.keys()
    return {key for key in keys if outputs[key].files.keys().isdisjoint([MANIFEST_FILE, IN_PROGRESS_FILE])}


def _describe_output(root: Path, output: StoredOutput) -> dict[str, Any]:
    return {"directory": f"{root}/{output.key}", "bytes": output.size, "time": format_iso_time(output.time)}
