"""Snapshots, and the format versions of stored data."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipelines.core.outputs import MANIFEST_FILE, Output
from pipelines.train import snapshots
from prospect.errors import InputError


def save_snapshot(directory, step, *ranks):
    with ThreadPoolExecutor(1) as executor:
        for rank in ranks:
            step_directory = directory / f"step-{step}-a"
            snapshots.write_snapshot(
                step_directory, rank, 2, lambda path: path.write_text("weights"), executor
            ).result()
    return [snapshot.step for snapshot in snapshots.list_complete_snapshots(directory)]


def test_snapshot_is_pruned_only_after_newer_snapshots_complete(tmp_path):
    assert save_snapshot(tmp_path, 8, 0, 1) == [8]
    assert save_snapshot(tmp_path, 9, 0, 1) == [8, 9]
    assert save_snapshot(tmp_path, 10, 0) == save_snapshot(tmp_path, 11, 1) == [8, 9]
    assert save_snapshot(tmp_path, 11, 0) == [9, 11]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step-11-a", "step-9-a"]


def test_list_complete_snapshots_of_release_0_1_returns_last_completed(tmp_path):
    for step in 200, 400:
        directory = tmp_path / f"step-{step}"
        directory.mkdir()
        (directory / "step").write_text(str(step))
        (directory / "rank-0.safetensors").write_text("weights")
    index = {"latest_checkpoint_result": {"checkpoint_dir_name": "step-200", "metrics": {}}}
    (tmp_path / "checkpoint_manager_snapshot.json").write_text(json.dumps(index))
    (snapshot,) = snapshots.list_complete_snapshots(tmp_path)
    assert (snapshot.step, list(snapshot.checksums)) == (200, ["rank-0.safetensors"])


def test_manifest_with_newer_format_is_rejected_with_file_name(tmp_path):
    (tmp_path / MANIFEST_FILE).write_text(json.dumps({"format": 2, "all": "different"}))
    with pytest.raises(InputError, match=f"{MANIFEST_FILE} has format version 2, from a newer release"):
        Output.find_finished(tmp_path)
