"""A robot moves only on a complete, visible instruction."""

from urllib.parse import quote, urlencode

import pytest

from pipelines.data.session_recordings import Recording
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import ROBOT, compute_local_chunks, run_server
from tests.support import STOP

SPECIAL_TEXT = 'Pass R&D; go 50% of the way to room #3+4, then stop at "exit"?'
INVISIBLE_TEXTS = [
    "",
    " \t\r\n",
    "\xa0\u3000",
    "\u200b",
    "\ufeff\u2060",
    "\x00\x1b\x7f",
    "\u202e \xad",
    "\u3164",
    "\u2800",
    "\ufe0f",
    "\U000e0041",
]


def assert_rejected(robot, expected_status, expected_detail):
    assert robot.step(generate_frames(1)[0]) == (STOP,)
    assert robot.response.status_code == expected_status
    assert expected_detail in robot.response.json()["detail"]


@pytest.mark.parametrize(
    ("text", "expected_detail"),
    [
        ("Go to room #3 and stop.", "unescaped #"),
        ("Go left. #2 is the door.", "unescaped #"),
        ('"Go to room#3 and stop."', "no closing quote"),
        ('"Go left.#2 is the door."', "no closing quote"),
        ('"#3 is the room."', "no closing quote"),
        ('"Go to "A"#3."', "no closing quote"),
        ('"Go to "#3" and stop."', "unescaped #"),
        ("Go left & stop.", "unescaped &"),
        ("Go left&", "unescaped &"),
        ("Go left&#38;stop.", "unescaped &"),
        ("Go left&instruction=stop", "unescaped &"),
        ("Go to room 3+4.", "unescaped +"),
        ("Go 50%before the door.", "unescaped %"),
        ("Go 50% of the way to %233.", "unescaped %"),
    ],
)
def test_url_instruction_with_unescaped_character_is_rejected(server, text, expected_detail):
    assert_rejected(server.create_raw_streamvln_client(f"?instruction={text}"), 422, expected_detail)


@pytest.mark.parametrize(
    ("query", "expected_instruction"),
    [
        ("instruction=Walk to the door and stop.", "Walk to the door and stop."),
        ('instruction="Walk to the door"', "Walk to the door"),
        ("instruction=Go left; is x=1? Stop at 50% of a/b", "Go left; is x=1? Stop at 50% of a/b"),
        ("instruction=左转。", "左转。"),
        (f'instruction="{quote(SPECIAL_TEXT)}"', SPECIAL_TEXT),
        (urlencode({"instruction": SPECIAL_TEXT}), SPECIAL_TEXT),
    ],
)
def test_url_instruction_reaches_model_unchanged(server, agent, query, expected_instruction):
    robot = server.create_raw_streamvln_client(f"?{query}")
    assert [robot.step(frame) for frame in generate_frames(2)] == compute_local_chunks(
        agent, expected_instruction, generate_frames(2)
    )
    assert robot.response.json()["instruction"] == expected_instruction


def test_server_instruction_applies_and_rejects_other_text(agent):
    with run_server(agent, instruction=SPECIAL_TEXT) as server:
        robot = server.create_raw_streamvln_client("")
        assert [robot.step(frame) for frame in generate_frames(3)] == compute_local_chunks(
            agent, SPECIAL_TEXT, generate_frames(3)
        )
        assert robot.response.json()["instruction"] == SPECIAL_TEXT
        assert_rejected(server.create_streamvln_client("Pass R"), 409, "--instruction and the URL differ")


def test_form_instruction_applies_and_must_match_url(server, agent):
    robot = server.create_raw_streamvln_client("", instruction=SPECIAL_TEXT)
    assert [robot.step(frame) for frame in generate_frames(3)] == compute_local_chunks(
        agent, SPECIAL_TEXT, generate_frames(3)
    )
    robot = server.create_raw_streamvln_client(f"?instruction={INSTRUCTIONS[0]}", instruction=INSTRUCTIONS[1])
    assert_rejected(robot, 409, "the URL and `json` differ")


@pytest.mark.parametrize("text", INVISIBLE_TEXTS, ids=ascii)
def test_invisible_instruction_is_rejected_on_every_route(server, text):
    assert server.send_request("POST", "/sessions", json={"instruction": text}).status_code == 422
    assert_rejected(server.create_streamvln_client(text), 422, "no visible text")
    assert_rejected(server.create_raw_streamvln_client("", instruction=text), 422, "no visible text")


def test_stored_recording_with_invisible_instruction_opens():
    assert Recording(instruction="\u200b", embodiment=ROBOT, answers=[]).instruction == "\u200b"
