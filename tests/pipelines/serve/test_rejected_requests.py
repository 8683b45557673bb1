"""A rejected request changes no session state."""

import time

import numpy as np
import pytest

from pipelines.data.session_recordings import find_recordings, read_success_mark
from prospect.client import ServerError
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import (
    compute_local_chunks,
    encode_upload,
    find_stopping_episode,
    request_chunks,
    run_server,
)
from tests.support import STOP

INSTRUCTION = INSTRUCTIONS[0]
VALID_IMAGE = encode_upload(generate_frames(1)[0])
LIMITS = {"max_pixels": 10_000, "max_upload_bytes": 100_000, "max_instruction_bytes": 100}
REJECTED_RESETS = {
    "corrupt frame": (None, b"corrupt", 400),
    "too many pixels": (None, encode_upload(np.zeros((101, 100, 3), np.uint8)), 413),
    "too many bytes": (None, bytes(100_001), 413),
    "long instruction": ("a" * 101, VALID_IMAGE, 413),
    "invisible instruction": ("\u200b", VALID_IMAGE, 422),
}


@pytest.fixture(scope="module")
def episode(stopping_agent):
    return find_stopping_episode(stopping_agent)


@pytest.fixture(scope="module")
def stopping_server(stopping_agent):
    with run_server(stopping_agent, **LIMITS) as server:
        yield server


@pytest.mark.parametrize("has_ended", [True, False])
@pytest.mark.parametrize("case", REJECTED_RESETS)
def test_rejected_reset_leaves_session_unchanged(stopping_server, episode, case, has_ended):
    instruction, image, expected_status = REJECTED_RESETS[case]
    turn_count = len(episode.chunks) if has_ended else 1
    robot = stopping_server.create_streamvln_client(episode.instruction)
    chunks = [robot.step(frame) for frame in episode.frames[:turn_count]]

    restarted_robot = stopping_server.create_streamvln_client(instruction or episode.instruction)
    assert restarted_robot.post_image(image) == (STOP,)
    assert restarted_robot.response.status_code == expected_status

    chunks += [robot.step(frame) for frame in episode.frames[turn_count:]]
    assert chunks == episode.chunks + [(STOP,)] * (len(episode.frames) - len(episode.chunks))
    assert robot.response.json()["ended"] == "stopped"


def test_rejected_first_reset_opens_no_session(agent):
    with run_server(agent) as server:
        robot = server.create_streamvln_client(INSTRUCTION)
        assert robot.post_image(b"corrupt") == (STOP,)
        assert server.create_client().get_health().sessions == 0
        assert robot.post_image(VALID_IMAGE) == (STOP,)
        assert robot.response.status_code == 404


def test_reset_on_full_server_keeps_ended_session(stopping_agent, episode):
    with run_server(stopping_agent, max_sessions=1) as server:
        robot = server.create_streamvln_client(episode.instruction)
        assert [robot.step(frame) for frame in episode.frames][-1] == (STOP,)
        server.create_client().open(INSTRUCTION)
        restarted_robot = server.create_streamvln_client(episode.instruction)
        assert restarted_robot.post_image(VALID_IMAGE) == (STOP,)
        assert restarted_robot.response.status_code == 429
        assert robot.post_image(VALID_IMAGE) == (STOP,)
        assert robot.response.json()["ended"] == "stopped"


def test_reset_on_full_server_replaces_active_session(agent):
    with run_server(agent, max_sessions=1) as server:
        server.create_streamvln_client(INSTRUCTION).post_image(VALID_IMAGE)
        robot = server.create_streamvln_client(INSTRUCTION)
        assert [robot.step(frame) for frame in generate_frames(2, 1)] == compute_local_chunks(
            agent, INSTRUCTION, generate_frames(2, 1)
        )
        assert server.create_client().get_health().sessions == 1


@pytest.mark.parametrize(
    ("turn", "image", "status"), [(0, b"corrupt", 400), (5, VALID_IMAGE, 409)], ids=["400", "409"]
)
def test_rejected_turns_do_not_postpone_expiry(agent, turn, image, status):
    with run_server(agent, idle_seconds=0.5) as server:
        path = f"/sessions/{server.create_client().open(INSTRUCTION).id}/turns/{turn}"
        deadline = time.monotonic() + 10
        while (response := server.send_request("PUT", path, data=image)).status_code == status:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert response.status_code == 404


@pytest.mark.parametrize("success", [True, False, None])
def test_close_stores_success_mark(agent, tmp_path, success):
    with run_server(agent, record=tmp_path) as server, server.create_client().open(INSTRUCTION) as session:
        request_chunks(session, generate_frames(1))
        assert (
            server.send_request("PUT", f"/sessions/{session.id}/outcome", json={"success": "no"}).status_code
            == 422
        )
        session.close(success=success)
        assert server.create_client().get_health().sessions == 0
    assert [read_success_mark(directory) for directory in find_recordings(tmp_path)] == [success]


@pytest.mark.parametrize(("is_recording", "status"), [(False, 409), (True, 500)])
def test_close_with_unstored_mark_raises_and_keeps_session(agent, tmp_path, is_recording, status):
    unwritable_directory = tmp_path / "file"
    unwritable_directory.touch()
    with run_server(agent, record=unwritable_directory if is_recording else None) as server:
        session = server.create_client().open(INSTRUCTION)
        with pytest.raises(ServerError, match="mark") as raised:
            session.close(success=True)
        assert raised.value.status == status
        assert request_chunks(session, generate_frames(2)) == compute_local_chunks(
            agent, INSTRUCTION, generate_frames(2)
        )
