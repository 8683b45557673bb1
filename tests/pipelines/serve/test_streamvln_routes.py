"""`/eval_vln`, as StreamVLN's client uses it."""

import pytest

from pipelines.data.frames import decode_frames
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import (
    ROBOT,
    Server,
    StreamVlnClient,
    compute_local_chunks,
    encode_upload,
    run_server,
)
from tests.support import STOP

INSTRUCTION, OTHER_INSTRUCTION = INSTRUCTIONS


def test_eval_vln_converts_bgr_jpeg_to_rgb(server, agent):
    images = generate_frames(6)
    robot = server.create_streamvln_client(INSTRUCTION)
    sent_frames = decode_frames(encode_upload(image[..., ::-1], "jpeg") for image in images)
    assert [robot.step(image, "jpeg") for image in images] == compute_local_chunks(
        agent, INSTRUCTION, sent_frames[..., ::-1].copy()
    )
    assert compute_local_chunks(agent, INSTRUCTION, sent_frames) != compute_local_chunks(
        agent, INSTRUCTION, sent_frames[..., ::-1].copy()
    )


def test_eval_vln_separates_robots_by_name_and_resets_on_restart(server, agent):
    first_robot = server.create_streamvln_client(INSTRUCTION, "one")
    second_robot = server.create_streamvln_client(INSTRUCTION, "two")
    steps = [
        (first_robot.step(first_frame), second_robot.step(second_frame))
        for first_frame, second_frame in zip(generate_frames(4, 1), generate_frames(4, 2), strict=True)
    ]
    assert steps == list(
        zip(
            compute_local_chunks(agent, INSTRUCTION, generate_frames(4, 1)),
            compute_local_chunks(agent, INSTRUCTION, generate_frames(4, 2)),
            strict=True,
        )
    )
    restarted_robot = server.create_streamvln_client(OTHER_INSTRUCTION, "one")
    assert [restarted_robot.step(image) for image in generate_frames(3)] == compute_local_chunks(
        agent, OTHER_INSTRUCTION, generate_frames(3)
    )
    assert (first_robot.step(generate_frames(1)[0]), first_robot.response.status_code) == ((STOP,), 409)


@pytest.mark.parametrize(
    ("build_url", "status", "expected_text"),
    [
        (lambda server: f"{server.url}/eval_vln?instruction=Go", 401, "NAME:TOKEN@"),
        (
            lambda server: Server(server.url, "wrong").create_streamvln_client(INSTRUCTION).url,
            401,
            "missing or wrong",
        ),
        (
            lambda server: server.create_streamvln_client(INSTRUCTION).url.partition("?")[0],
            422,
            "No instruction is given",
        ),
        (lambda server: server.create_streamvln_client("Go").url + " left & stop", 422, "unescaped &"),
        (lambda server: server.create_streamvln_client("left " * 1000).url, 413, "limit is 4,096"),
        (
            lambda server: server.create_streamvln_client(INSTRUCTION).url.replace("eval_vln", "eval"),
            404,
            "Not Found",
        ),
    ],
)
def test_eval_vln_with_invalid_url_returns_stop_and_cause(server, build_url, status, expected_text):
    robot = StreamVlnClient(build_url(server))
    assert (robot.step(generate_frames(1)[0]), robot.response.status_code) == ((STOP,), status)
    assert expected_text in robot.response.json()["detail"]


def test_eval_vln_without_session_returns_stop(server):
    robot = server.create_streamvln_client(INSTRUCTION, "forgotten")
    robot.is_first_request = False
    assert [robot.step(image) for image in generate_frames(2)] == [(STOP,)] * 2
    assert robot.response.status_code == 404


def test_eval_vln_with_other_turn_angle_returns_stop(agent):
    with run_server(agent, ROBOT.copy_with_overrides({"turn": 30})) as server:
        robot = server.create_streamvln_client(INSTRUCTION)
        assert robot.step(generate_frames(1)[0]) == (STOP,)
    assert "turns 15 degrees, but the checkpoint" in robot.response.json()["detail"]
