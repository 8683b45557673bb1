"""Trajectories as StreamVLN, SimpleVLN and JanusVLN write them."""

import json
import shutil

import pytest

from pipelines.cli import main
from prospect.errors import InputError
from tests.pipelines.dagger.import_helpers import CASES, create_job, run_import
from tests.pipelines.miniature_data import generate_grey_frames, write_frames, write_json
from tests.support import DATA, FORWARD, LEFT, RIGHT, STOP, load_json

TRAJECTORIES = CASES / "trajectories"
JANUS_FRAME = TRAJECTORIES / "janusvln_frames/train/1/step_0002_STOP.png"


def write_annotation(directory, file_name, episode_id=1, frame_count=3, **fields):
    annotation = {
        "id": episode_id,
        "video": f"images/{episode_id}",
        "instructions": ["Go."],
        "actions": [-1, 1, 2],
    }
    write_json(directory / file_name, [annotation | fields])
    write_frames(directory / f"images/{episode_id}/rgb", generate_grey_frames(frame_count))


def write_janus_episode(directory, *names):
    directory.mkdir(parents=True)
    for name in names:
        shutil.copy(JANUS_FRAME, directory / f"step_{name}.png")


def write_episodes(directory, instructions, **entry):
    """Return import settings for episodes with ids from 1 and these `(text, language)` instructions."""
    template = load_json(DATA / "habitat/episodes.json.gz")["episodes"][0]
    episodes = [
        template | {"episode_id": index, "instruction": {"instruction_text": text, "language": language}}
        for index, (text, language) in enumerate(instructions, 1)
    ]
    write_json(directory / "episodes.json", {"episodes": episodes})
    entry |= {"episodes": str(directory / "episodes.json"), "scenes": str(directory / "scenes")}
    return {"episodes": "train", "data": {"train": entry}}


@pytest.mark.parametrize(
    ("directory", "annotation_file", "expected_actions"),
    [
        ("streamvln_rank_file", None, [RIGHT, FORWARD, FORWARD, STOP]),
        ("simplevln_release/R2R", None, [RIGHT, FORWARD, FORWARD, STOP]),
        (
            "simplevln_release/R2R",
            "simplevln_release/annotations/R2R/annotations.json",
            [RIGHT, FORWARD, FORWARD, STOP],
        ),
        ("simplevln_dagger", None, [RIGHT, FORWARD, FORWARD, STOP]),
        ("simplevln_dagger", "simplevln_dagger/annotations_actions.json", [RIGHT, FORWARD, FORWARD, STOP]),
        ("trailing_stop", None, [FORWARD, FORWARD, LEFT, STOP]),
        ("trailing_stop/images", "trailing_stop/annotations.json", [FORWARD, FORWARD, LEFT, STOP]),
    ],
)
def test_import_known_layout_reads_actions_and_instruction(
    tmp_path, directory, annotation_file, expected_actions
):
    settings = {"annotations": str(TRAJECTORIES / annotation_file)} if annotation_file else {}
    (row,) = run_import(TRAJECTORIES / directory, tmp_path, **settings)
    assert (row.episode_id, row.instruction, row.actions) == ("7", "Walk to the door.", expected_actions)
    assert len(row.frames) == 2


@pytest.mark.parametrize(
    ("path", "mean_actions"),
    [
        ("streamvln_rank_file", 4),
        ("streamvln_rank_file/annotations_0.json", 4),
        ("simplevln_release/R2R", 4),
        ("simplevln_release/annotations/R2R/annotations.json", 4),
        ("simplevln_dagger", 4),
        ("simplevln_dagger/annotations_actions.json", 4),
        ("trailing_stop", 4),
        ("janusvln_frames", 3),
    ],
)
def test_inspect_known_layout_agrees_with_import(capsys, path, mean_actions):
    assert main(["inspect", str(TRAJECTORIES / path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["trajectories"], summary["with_frames"], summary["mean_actions"]) == (1, 1, mean_actions)


def test_import_rank_files_merges_in_order_without_duplicates(tmp_path):
    for rank in range(12):
        write_annotation(tmp_path, f"annotations_{rank}.json", episode_id=min(rank, 10))
    assert [row.episode_id for row in run_import(tmp_path, tmp_path / "root")] == list(map(str, range(11)))
    inputs = create_job(tmp_path, tmp_path / "root").get_fingerprint_inputs()
    write_json(tmp_path / "annotations_5.json", [load_json(tmp_path / "annotations_5.json")[0] | {"id": 99}])
    assert create_job(tmp_path, tmp_path / "root").get_fingerprint_inputs() != inputs


def test_import_merged_file_supersedes_rank_files(tmp_path):
    write_annotation(tmp_path, "annotations_actions.json", episode_id=1)
    write_annotation(tmp_path, "annotations_actions_0.json", episode_id=2)
    assert [row.episode_id for row in run_import(tmp_path, tmp_path / "root")] == ["1"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["annotations_v1-2.json", "annotations_v1-3.json"], "several versions"),
        (["annotations_0.json", "annotations_v1-3.json"], "several versions"),
        (["annotations_0.json", "annotations_2.json"], "no annotation file of rank 1"),
        (["annotations_0.json", "annotations_1.json"], "different actions or instructions for images/1"),
    ],
)
def test_import_ambiguous_annotation_files_rejects_by_name(tmp_path, names, message):
    for name in names:
        write_annotation(tmp_path, name, instructions=[name])
    with pytest.raises(InputError, match=message) as error:
        create_job(tmp_path, tmp_path / "root")
    assert all(name in str(error.value) for name in names)
    (row,) = run_import(tmp_path, tmp_path / "root", annotations=str(tmp_path / names[1]))
    assert row.instruction == names[1]


@pytest.mark.parametrize(
    ("fields", "frame_count"),
    [
        ({"actions": [-1, 1, 2, 0]}, 3),
        ({"actions": [-1, 1, 2, 0]}, 4),
        ({"actions": [-1, 1, 2, 0, 0]}, 5),
        ({"actions": [-1, 3, 3], "executed_actions": [1, 2, 0]}, 3),
    ],
)
def test_import_stored_stop_is_labelled_once_on_preceding_frame(tmp_path, fields, frame_count):
    write_annotation(tmp_path, "annotations.json", frame_count=frame_count, **fields)
    (row,) = run_import(tmp_path, tmp_path / "root")
    assert row.actions == [FORWARD, LEFT, STOP]
    assert row.frames.mean((1, 2, 3)).round().tolist() == [0, 4]


@pytest.mark.parametrize(
    ("actions", "frame_count"), [([-1, 1, 2], 4), ([-1, 1, 2, 0], 2), ([-1, 1, 2, 0], 5)]
)
def test_import_wrong_frame_count_is_rejected(tmp_path, actions, frame_count):
    write_annotation(tmp_path, "annotations.json", frame_count=frame_count, actions=actions)
    with pytest.raises(InputError, match=f"images/1 has {frame_count} frames for 3 actions"):
        create_job(tmp_path, tmp_path / "root")


@pytest.mark.parametrize("fields", [{"executed_actions": [1, 2, 1]}, {"terminal_action": 1}])
def test_import_episode_without_stop_is_counted_as_unfinished(tmp_path, capsys, fields):
    write_annotation(tmp_path, "annotations_0.json", episode_id=1, **fields)
    write_annotation(tmp_path, "annotations_1.json", episode_id=2)
    assert [row.episode_id for row in run_import(tmp_path, tmp_path / "root")] == ["2"]
    assert main(["inspect", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unfinished"] == 1


@pytest.mark.parametrize("instruction", [" ", "Go \ud83d", "Go. " * 5000], ids=["blank", "surrogate", "long"])
def test_import_unusable_instruction_is_rejected(tmp_path, instruction):
    write_annotation(tmp_path, "annotations.json", instructions=["Go.", instruction])
    with pytest.raises(InputError, match=r"annotations\.json, an instruction of images/1"):
        create_job(tmp_path, tmp_path / "root")


@pytest.mark.parametrize("directory", ["janusvln_frames", "janusvln_frames/train"])
def test_janusvln_case_takes_instruction_from_episodes(tmp_path, directory):
    settings = write_episodes(tmp_path, [("Walk to the door. ", "en-US"), ("Wait.", "en-US")])
    (row,) = run_import(TRAJECTORIES / directory, tmp_path, **settings)
    assert (row.episode_id, row.instruction, row.actions) == (
        "1",
        "Walk to the door.",
        [RIGHT, FORWARD, STOP],
    )


def test_janusvln_without_episodes_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"have no instructions\. Set `episodes`"):
        create_job(TRAJECTORIES / "janusvln_frames", tmp_path)


def test_janusvln_fingerprint_covers_instructions_and_actions(tmp_path):
    write_janus_episode(tmp_path / "train/1", "0000_TURN_LEFT", "0001_TURN_LEFT", "0002_STOP")

    def get_inputs(instruction):
        return create_job(
            tmp_path / "train", tmp_path, **write_episodes(tmp_path, [(instruction, "en")])
        ).get_fingerprint_inputs()

    original_inputs = get_inputs("Go.")
    assert get_inputs("Go.") == original_inputs != get_inputs("Go on.")
    (tmp_path / "train/1/step_0001_TURN_LEFT.png").rename(tmp_path / "train/1/step_0001_TURN_RIGHT.png")
    assert get_inputs("Go.") != original_inputs


def test_janusvln_id_without_episode_is_skipped_only_with_language_filter(tmp_path):
    for episode_id in 1, 2:
        write_janus_episode(tmp_path / f"train/{episode_id}", "0000_STOP")
    with pytest.raises(InputError, match=r"no episode of their id.*\n  - 2"):
        create_job(tmp_path / "train", tmp_path, **write_episodes(tmp_path, [("Go.", "en-US")]))
    settings = write_episodes(tmp_path, [("Go.", "en-US"), ("Jao.", "hi-IN")], languages="en")
    assert [row.episode_id for row in run_import(tmp_path / "train", tmp_path, **settings)] == ["1"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0000_TURN_LEFT", "0002_STOP"], "step_0002_STOP.png should be step 1"),
        (["0000_TURN_LEFT", "0000_TURN_RIGHT", "0001_STOP"], "step_0000_TURN_RIGHT.png should be step 1"),
        (["0000_LOOK_UP", "0001_STOP"], "step_0000_LOOK_UP.png is not one of"),
        (["0000_STOP", "0001_STOP"], "step_0001_STOP.png follows a STOP"),
        (["0000_TURN_LEFT"], "ends with a STOP frame"),
    ],
)
def test_janusvln_malformed_episode_is_rejected(tmp_path, names, message):
    write_janus_episode(tmp_path / "train/1", *names)
    with pytest.raises(InputError, match=message):
        create_job(tmp_path / "train", tmp_path)


def test_janusvln_several_splits_are_rejected(tmp_path):
    for split in "train", "val_seen":
        write_janus_episode(tmp_path / split / "1", "0000_STOP")
    with pytest.raises(InputError, match=r"several splits.*\n.*train\n.*val_seen"):
        create_job(tmp_path, tmp_path)
