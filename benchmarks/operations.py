"""The wall time of `status`, `logs` and `gc` on a root of 500 outputs, including the interpreter's start.

The root is written directly, as if a chain of ten stages had run with 50 different settings.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from infra.cluster.log_file import open_log_file
from infra.storage.files import remove_directory, write_bytes, write_json
from infra.storage.paths import resolve_path
from infra.storage.prefetching import map_io
from model.card import Card
from pipelines.config.loader import load_recipe
from pipelines.core.outputs import MANIFEST_FILE, OUTPUT_FILES, SUMMARY_FILE, Manifest
from pipelines.core.reuse import get_fingerprint
from pipelines.core.source import SOURCE_ROOT
from pipelines.orchestration.inventory import update_index
from pipelines.orchestration.status_file import record_status

STAGE_COUNT = 10
RUN_COUNT = 50
LOG_LINES_PER_STAGE = 1000


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return each command's seconds. The root is a new directory under `--root`, or a temporary one."""
    root = resolve_path(arguments.root or tempfile.gettempdir()) / f"operations-{uuid.uuid4().hex[:8]}"
    try:
        _write_root(root)
        result: dict[str, Any] = {"outputs": STAGE_COUNT * RUN_COUNT}
        result["status_without_cache_seconds"], _ = _time_command("status", root)
        update_index(root)  # Every run ends with this.
        result["status_seconds"], _ = _time_command("status", root)
        result["logs_seconds"], _ = _time_command("logs", root, "stage0")
        result["gc_dry_run_seconds"], _ = _time_command("gc", root, "--dry-run")
        result["gc_seconds"], collection = _time_command("gc", root)
        return result | {"freed_outputs": len(collection["freed"])}
    finally:
        remove_directory(root)


def _time_command(*arguments: object) -> tuple[float, dict[str, Any]]:
    start_time = time.perf_counter()
    stdout = subprocess.check_output([sys.executable, "-m", "pipelines", *map(str, arguments), "--json"])
    return time.perf_counter() - start_time, json.loads(stdout)


def _write_root(root: Path) -> None:
    """Each output has the files and the manifest of a checkpoint, which is the largest kind."""
    recipe = load_recipe("smoke", [])
    assert recipe.model
    card_fields = Card.from_model(recipe.model, recipe.embodiment).get_fingerprint_fields()
    source_files = {str(path.relative_to(SOURCE_ROOT)): "0" * 8 for path in SOURCE_ROOT.glob("model/**/*.py")}
    files: dict[Path, bytes] = {}
    keys: dict[str, str] = {}
    for run_index in range(RUN_COUNT):
        keys = {}
        for stage in (f"stage{index}" for index in range(STAGE_COUNT)):
            made_from = {"kind": "train", "steps": run_index, **card_fields}
            manifest = Manifest(
                product="checkpoint",
                fingerprint=get_fingerprint(made_from),
                source=None,
                made_from=made_from,
                files=dict.fromkeys(OUTPUT_FILES["checkpoint"], "0" * 64),
                result={},
                seconds=1,
                recipe=recipe.model_dump(mode="json", exclude_unset=True),
                finished_at=datetime.now(UTC),
                inputs=list(keys.values())[-1:],
                source_files=source_files,
            )
            keys[stage] = f"{stage}/{manifest.fingerprint}"
            files |= {root / keys[stage] / name: b"content" for name in manifest.files}
            files[root / keys[stage] / MANIFEST_FILE] = manifest.model_dump_json(indent=2).encode()
    list(map_io(lambda path: write_bytes(path, files[path]), files, root))
    write_json(root / SUMMARY_FILE, {"outputs": {stage: str(root / key) for stage, key in keys.items()}})
    with record_status(root) as status, open_log_file(root) as log_file:
        status.add_stages(keys)
        for stage, key in keys.items():
            status.start_stage(stage, key, log_file.path.name)
            log_file.append_driver_text(stage, "A line of a worker's output.\n" * LOG_LINES_PER_STAGE)
            status.update_stage(stage, state="finished")
