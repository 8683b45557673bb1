"""Loading the results, trajectories and agents of the `smoke` run and of other codebases."""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipelines.api import InputError, load_agent, load_results, load_trajectories
from pipelines.core.outputs import locate_output
from pipelines.data.frame_datasets import FrameDataset
from tests.support import DATA, load_json


def test_load_results_of_root_matches_summary(root):
    expected = load_json(root / "summary.json")["evals"]
    frame = load_results(root, format="pandas")
    means = frame.groupby("result")[["sr", "spl", "ne", "ndtw"]].mean()
    assert set(means.index) == expected.keys()
    for name, row in means.iterrows():
        assert row.to_dict() == pytest.approx({metric: expected[name][metric] for metric in row.index})
    assert frame["poses"].map(len).tolist() == (frame["steps"] + 1).tolist()
    assert set(load_results(root / "stage1", root / "stage2")["result"].to_pylist()) == {"stage1", "stage2"}


def test_load_results_of_external_result_has_null_for_unrecorded_values():
    table = load_results(DATA / "cases/results/per_episode")
    assert len(table) == 4
    assert (table["sr"].null_count, table["poses"].null_count) == (0, 4)


def test_load_trajectories_yields_training_rows_and_frames(root):
    directories = [locate_output(str(root / name)) for name in ("demonstrations", "dagger")]
    dataset = FrameDataset.open(directories, ["episode_id", "expert"])
    trajectories = list(load_trajectories(root / "demonstrations", root / "dagger"))
    assert [trajectory.expert for trajectory in trajectories] == dataset.table["expert"].to_pylist()
    trajectory = trajectories[-1]
    assert trajectory.frames.shape == (trajectory.turns + 1, 48, 64, 3)
    assert np.array_equal(trajectory.frames, dataset.read_frames(dataset.table["frames"][-1].as_py()))
    assert np.array_equal(trajectory.read_frames([-1, 0]), trajectory.frames[[-1, 0]])


def test_load_trajectories_needs_neither_frames_nor_new_columns(root, tmp_path):
    table = pq.read_table(locate_output(str(root / "dagger")) / "trajectories.parquet")
    old_columns = set(table.column_names) - {"proposed", "is_expert_turn", "goal_distances", "usable"}
    usable = [False] + [True] * (len(table) - 1)
    old_table = table.select(list(old_columns)).append_column("usable", [usable])
    pq.write_table(old_table, tmp_path / "trajectories.parquet")
    trajectories = list(load_trajectories(tmp_path, include_unusable=True))
    assert len(trajectories) == len(list(load_trajectories(tmp_path))) + 1 == len(table)
    assert trajectories[0].proposed is None
    with pytest.raises(InputError, match="has no frames"):
        trajectories[0].read_frames()


def test_load_agent_accepts_stage_directory(tmp_path):
    output_directory = shutil.copytree(DATA / "checkpoint", tmp_path / "train2" / ("0" * 12))
    (output_directory / "manifest.json").write_text('{"files": {}}')
    agent = load_agent(tmp_path / "train2", device="cpu")
    (decision,) = agent.step([agent.start("go left")], np.zeros((1, 48, 64, 3), np.uint8))
    assert 1 <= len(decision.chunk) <= 4


@pytest.mark.parametrize("load", [load_results, load_trajectories, load_agent])
def test_loader_rejects_directory_without_output(load, tmp_path):
    with pytest.raises(InputError, match=tmp_path.name):
        load(tmp_path)
