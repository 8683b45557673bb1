"""Row selection in the `questions` stage: `limit`, missing media and MMC4's image layouts."""

import json
import random

import pytest

from infra.storage.listing_cache import ListingCache
from infra.storage.tables import read_table
from pipelines.cli import main
from pipelines.vqa.annotations import read_questions
from pipelines.vqa.selection import RowSelector
from prospect.errors import InputError
from tests.pipelines.commands import read_result, run_in_process
from tests.pipelines.miniature_data import (
    build_chat_row,
    create_parent,
    generate_grey_frames,
    write_json,
    write_mmc4_shard,
    write_video,
)


def select_items(annotation_files, media, limit=None, seed=0):
    rows = [(index, row) for index, file in enumerate(annotation_files) for row in read_questions(file)]
    selector = RowSelector(annotation_files, media, ListingCache())
    return list(selector.select_items(rows, limit, seed)), selector


def get_answers(items):
    return [answer for item in items for _, _, answer in item.exchanges]


def write_conversations(directory, row_count, missing_count):
    """The videos of the first `missing_count` rows do not exist."""
    write_json(
        directory / "rows.json",
        [build_chat_row(f"{number}.mp4", "What?", str(number)) for number in range(row_count)],
    )
    for number in range(missing_count, row_count):
        write_video(directory / f"videos/{number}.mp4", generate_grey_frames(2))
    (directory / "videos").mkdir(exist_ok=True)
    return directory / "rows.json"


def write_recipe(directory, **fields):
    stage = {"kind": "questions", "annotations": "rows.json", "media": "videos"} | fields
    recipe = {"data_root": str(directory), "resources": {"gpus": 0}, "stages": {"videos": stage}}
    write_json(directory / "recipe.yaml", recipe)
    return directory / "recipe.yaml"


@pytest.mark.parametrize(("limit", "expected_count"), [(5, 5), (14, 14), (100, 14), (None, 14)])
def test_limit_counts_only_documents_with_images(tmp_path, limit, expected_count):
    shard = write_mmc4_shard(tmp_path / "docs.jsonl", range(200))
    for number in range(14):
        create_parent(tmp_path / f"images/{number}.jpg").touch()
    answers = get_answers(select_items([shard], tmp_path / "images", limit)[0])
    assert len(set(answers)) == len(answers) == expected_count
    assert set(answers) <= {f"Text {number}." for number in range(14)}


def test_limit_without_missing_media_keeps_seeded_sample(tmp_path):
    """Stored fingerprints depend on this sample and its order."""
    items, selector = select_items([write_conversations(tmp_path, 30, 0)], tmp_path / "videos", 6, seed=3)
    assert get_answers(items) == list(map(str, random.Random(3).sample(range(30), 6)))
    assert selector.skipped_count == 0


@pytest.mark.parametrize(
    "directories",
    [
        (".", "."),
        ("7", "9"),
        ("0", "2"),
        ("docs_no_face_shard_7_v3_images", "docs_no_face_shard_9_v3_images"),
    ],
    ids=["flat", "shard number", "index in the range", "shard name"],
)
def test_mmc4_images_are_found_in_each_downloader_layout(tmp_path, directories):
    shards = []
    expected_files = []
    for number, directory in zip((7, 9), directories, strict=True):
        shards.append(write_mmc4_shard(tmp_path / f"docs_no_face_shard_{number}_v3.jsonl", [number]))
        expected_files.append(create_parent(tmp_path / "images" / directory / f"{number}.jpg"))
        expected_files[-1].touch()
    items, _ = select_items(shards, tmp_path / "images")
    assert [item.files for item in items] == [(str(file),) for file in expected_files]


@pytest.mark.parametrize(("row_count", "missing_count"), [(2, 1), (30, 3)])
def test_select_items_with_few_missing_videos_skips_their_rows(tmp_path, row_count, missing_count):
    annotation_file = write_conversations(tmp_path, row_count, missing_count)
    items, selector = select_items([annotation_file], tmp_path / "videos")
    assert get_answers(items) == list(map(str, range(missing_count, row_count)))
    assert selector.skipped_count == missing_count


@pytest.mark.parametrize(("row_count", "missing_count"), [(1, 1), (30, 4)])
def test_select_items_with_too_many_missing_videos_raises(tmp_path, row_count, missing_count):
    annotation_file = write_conversations(tmp_path, row_count, missing_count)
    with pytest.raises(InputError, match=rf"(?s){missing_count} of {row_count} clips are not in .*0\.mp4"):
        select_items([annotation_file], tmp_path / "videos")


@pytest.mark.parametrize(
    ("annotations", "media", "message"),
    [
        ("rows.json", "typo", "typo, which is not a directory"),
        ("rows.json", ".", "3 of 3 clips are not in"),
        ("docs.jsonl", "typo", "typo, which is not a directory"),
        ("docs.jsonl", "videos", "docs.jsonl is left. Check `sources`, and the media in"),
    ],
)
def test_plan_with_wrong_media_path_reports_problem(tmp_path, capsys, annotations, media, message):
    write_conversations(tmp_path, 3, 0)
    write_mmc4_shard(tmp_path / "docs.jsonl", range(3))
    assert main(["plan", str(write_recipe(tmp_path, annotations=annotations, media=media)), "--json"]) == 2
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert message in problem


def test_run_reports_skipped_rows_before_and_after_stage(tmp_path, capsys, in_process_workers):
    write_conversations(tmp_path, 3, 1)
    output = run_in_process("run", write_recipe(tmp_path), out=tmp_path / "out")["videos"]
    assert read_result(output) == {"conversations": 2, "undecodable": 0, "skipped": 1}
    assert len(read_table(output / "questions.parquet")) == 2
    messages = capsys.readouterr().err
    assert "videos: 2 rows are used, and 1 are skipped" in messages
    assert "0.mp4" in messages
    assert "2 conversations, 1 skipped without media" in messages
