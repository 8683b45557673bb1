"""A recording holds the model's input frames, replays identically, and can be imported as training data."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from pipelines.cli import main
from pipelines.dagger.formats import read_folder
from pipelines.data.frames import decode_frames
from pipelines.data.session_recordings import find_recordings, get_frame_path, read_recording
from pipelines.serve.images import read_upload
from prospect.errors import InputError
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import (
    ROBOT,
    compute_local_chunks,
    encode_upload,
    record_sessions,
    request_chunks,
    run_server,
)

INSTRUCTION = INSTRUCTIONS[0]


@pytest.fixture(scope="module")
def recorded(stopping_agent, tmp_path_factory):
    return record_sessions(stopping_agent, tmp_path_factory.mktemp("sessions"))


def run_playback(checkpoint, directory, capsys, *options):
    assert main(["playback", str(checkpoint), str(directory), "--json", *options]) == 0
    return json.loads(capsys.readouterr().out)


def test_recorder_stores_model_input_frames(agent, checkpoint, tmp_path, capsys):
    uploads = [
        encode_upload(Image.fromarray(image).resize((99, 55)), "jpeg") for image in generate_frames(11)
    ]
    with run_server(agent, record=tmp_path, max_steps=41) as server:
        robot = server.create_streamvln_client(INSTRUCTION)
        chunks = [robot.post_image(upload) for upload in uploads]
    (directory,) = find_recordings(tmp_path)
    expected_frames = [read_upload(upload, ROBOT.camera, 2**25, bgr=True) for upload in uploads]
    assert np.array_equal(
        decode_frames(get_frame_path(directory, turn).read_bytes() for turn in range(11)), expected_frames
    )
    assert [response.actions for response in read_recording(directory).answers] == chunks
    assert run_playback(checkpoint, directory, capsys) == {"sessions": 1, "turns": 10, "differences": []}


def test_playback_matches_only_recording_checkpoint(recorded, stopping_checkpoint, checkpoint, capsys):
    matching, differing = (
        run_playback(directory, recorded.directory, capsys) for directory in (stopping_checkpoint, checkpoint)
    )
    assert matching == {"sessions": 3, "turns": 2 * len(recorded.chunks) + 1, "differences": []}
    assert [difference["recorded"] for difference in differing["differences"]] == [
        list(recorded.chunks[-1])
    ] * 2
    for batch_size in 1, 2:
        assert (
            run_playback(checkpoint, recorded.directory, capsys, f"--max-sessions={batch_size}") == differing
        )


def test_import_of_recordings_keeps_only_stopped_sessions_with_final_frame(recorded):
    assert main(["mark", "--success", str(recorded.directory)]) == 0
    entries = read_folder(recorded.directory, ROBOT).entries
    turn_count = len(recorded.chunks)
    assert [entry.chunks for entry in entries] == [recorded.chunks] * 2
    assert sorted(int(entry.files[-1][-8:-4]) for entry in entries) == [turn_count - 1, turn_count]
    with pytest.raises(InputError, match=r"turned 15 degrees, but `embodiment` declares 0.25 m and 30"):
        read_folder(recorded.directory, ROBOT.copy_with_overrides({"turn": 30}))


def edit_session_file(directory, change):
    content = json.loads((directory / "session.json").read_text())
    change(content)
    (directory / "session.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: get_frame_path(directory, 0).unlink(), "0000.png is missing"),
        (lambda directory: get_frame_path(directory, 0).write_bytes(b"PNG"), "0000.png is not a valid image"),
        (
            lambda directory: Image.new("RGB", (3, 3)).save(get_frame_path(directory, 0)),
            "0000.png does not have the recorded camera's size",
        ),
        (
            lambda directory: edit_session_file(
                directory, lambda content: content["answers"][0].update(actions=[1])
            ),
            "must be four moves",
        ),
        (
            lambda directory: edit_session_file(
                directory, lambda content: content["embodiment"].update(turn=30)
            ),
            "of another robot",
        ),
        (lambda directory: (directory / "session.json").unlink(), "has no session.json"),
    ],
)
def test_playback_with_corrupt_recording_names_cause(
    recorded, checkpoint, tmp_path, capsys, corrupt, message
):
    directory = shutil.copytree(find_recordings(recorded.directory)[0], tmp_path / "copy")
    corrupt(directory)
    assert main(["playback", str(checkpoint), str(directory)]) == 2
    assert message in capsys.readouterr().err


def test_session_with_unwritable_recording_continues(agent, tmp_path, caplog):
    (tmp_path / "file").touch()
    with run_server(agent, record=tmp_path / "file") as server:
        assert request_chunks(
            server.create_client().open(INSTRUCTION), generate_frames(3)
        ) == compute_local_chunks(agent, INSTRUCTION, generate_frames(3))
    assert caplog.text.count("stopped: Cannot write") == 1
