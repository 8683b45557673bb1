"""`prospect replay` of training trajectories."""

import csv
import gzip
import json
import shutil

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from playwright.sync_api import expect

from infra.storage.tables import read_table, write_table
from pipelines.data.frame_datasets import TRAJECTORIES_FILE, FrameDataset
from tests.pipelines.commands import read_result, run_in_process
from tests.pipelines.eval.scripted import HOUSE, get_cli_error, get_cli_json
from tests.pipelines.in_process import use_in_process_workers
from tests.support import DATA

SYMBOLS = "STOP", "↑", "←", "→"

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def dagger_directory(checkpoint, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trajectories")
    episodes = json.loads(gzip.decompress((DATA / "habitat/episodes.json.gz").read_bytes()))["episodes"][:2]
    (directory / "episodes.json.gz").write_bytes(gzip.compress(json.dumps({"episodes": episodes}).encode()))
    stage = {"kind": "dagger", "episodes": "house", "checkpoint": str(checkpoint), "max_steps": 24}
    recipe = {
        "simulator": {"backend": "builtin"},
        "data": {"house": {"episodes": str(directory / "episodes.json.gz"), "scenes": str(HOUSE.parents[1])}},
        "stages": {"dagger": stage | {"expert_share": 0.5}},
    }
    (directory / "recipe.yaml").write_text(json.dumps(recipe))
    with use_in_process_workers():
        return run_in_process("run", directory / "recipe.yaml", out=directory / "root")["dagger"]


@pytest.fixture(scope="module")
def row(dagger_directory):
    return read_table(dagger_directory / TRAJECTORIES_FILE).to_pylist()[0]


def format_chunks(*columns):
    return [
        " ".join(SYMBOLS[code] for code in chunk) for turn in zip(*columns, strict=True) for chunk in turn
    ]


def test_replay_page_of_trajectory_shows_chunks_and_map(dagger_directory, row, open_page, tmp_path, capsys):
    get_cli_json(capsys, "replay", dagger_directory.parent, row["episode_id"], "--out", tmp_path / "1.html")
    page = open_page(tmp_path / "1.html")
    assert row["expert"] != row["executed"]
    expected_chunks = format_chunks(row["expert"], row["proposed"], row["executed"])
    assert page.locator("#turns .chunk").all_text_contents() == expected_chunks
    expect(page.locator("#map image")).to_be_visible()
    expect(page.locator("#map .goal")).to_be_visible()
    page.get_by_label("Step", exact=True).fill("5")
    expect(page.locator("#turns [aria-current] td").first).to_have_text("2")
    distance = float(page.locator("#progress").text_content().split()[5])
    assert distance == pytest.approx(row["goal_distances"][1], abs=0.006)


def test_replay_video_of_trajectory_has_stored_frames_and_captions(dagger_directory, row, tmp_path, capsys):
    get_cli_json(capsys, "replay", dagger_directory, row["episode_id"], "--out", tmp_path / "1.mp4")
    with av.open(tmp_path / "1.mp4") as video:
        images = [frame.to_image() for frame in video.decode()]
    assert (len(images), images[0].size) == (len(row["poses"]), (384, 288 + 80))
    stored_frames = FrameDataset.open([dagger_directory]).read_frames(row["frames"]).astype(float)
    for step in 0, 5, 8:
        view = np.asarray(images[step].crop((0, 0, 384, 288)).resize((40, 30), Image.Resampling.BOX))
        errors = np.abs(stored_frames - view).mean(axis=(1, 2, 3))
        assert errors[step // 4] == errors.min()
        assert np.asarray(images[step])[290:].max() > 200


def test_replay_of_old_trajectory_without_poses_shows_chunks(
    dagger_directory, row, open_page, tmp_path, capsys
):
    """An `import` stage stores no poses, and release 0.5.0 stored no proposals."""
    directory = shutil.copytree(dagger_directory, tmp_path / "imported")
    table = read_table(directory / TRAJECTORIES_FILE).drop_columns(["proposed", "goal_distances", "poses"])
    write_table(directory / TRAJECTORIES_FILE, table.append_column("poses", pa.nulls(len(table))))
    get_cli_json(capsys, "replay", directory, row["episode_id"], "--out", tmp_path / "1.html")
    page = open_page(tmp_path / "1.html")
    assert page.locator("#turns .chunk").all_text_contents() == format_chunks(row["expert"], row["executed"])
    expect(page.locator("#map")).to_be_hidden()
    page.locator("#turns tbody tr").nth(1).click()
    expect(page.locator("#progress")).to_have_text(f"step 4 of {len(row['poses']) - 1}")


def test_replay_of_trajectory_with_bad_arguments_is_rejected(dagger_directory, row, tmp_path, capsys):
    command = "replay", dagger_directory, "--out", tmp_path / "1.html"
    assert "has no episode absent. It has episodes" in get_cli_error(capsys, *command, "absent")
    assert "Remove it" in get_cli_error(capsys, *command, row["episode_id"], "--success-distance=1")
    assert "No result is called" in get_cli_error(capsys, *command, row["episode_id"], "--name=other")


def test_report_of_root_without_evaluations_has_dagger_statistics(dagger_directory, tmp_path, capsys):
    get_cli_json(capsys, "report", dagger_directory.parents[1], "--out", tmp_path / "report.csv")
    with (tmp_path / "report.csv").open(encoding="utf-8-sig") as file:
        (record,) = csv.DictReader(file)
    policy = read_result(dagger_directory)["policy"]
    assert float(record["First action"]) == 100 * policy["first_action_agreement"]
    assert float(record["Premature STOPs"]) == 100 * policy["premature_stop_rate"]
