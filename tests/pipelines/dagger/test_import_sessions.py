"""Only sessions that are marked successful become training data."""

import json

import pytest
from PIL import Image

from pipelines.cli import main
from prospect.errors import InputError
from prospect.files import hash_file
from prospect.settings import hash_json
from tests.pipelines.dagger.import_helpers import EMBODIMENT, create_job, run_import
from tests.pipelines.miniature_data import write_json


@pytest.fixture
def sessions(tmp_path):
    """Sessions as 0.3.1 recorded them: `a`, `b` and `c` stopped, and `d` was abandoned."""
    stopped = {"turn": 0, "actions": [1, 0], "ended": "stopped"}
    answers = {"a": stopped, "b": stopped, "c": stopped, "d": {"turn": 0, "actions": [1, 1, 1, 1]}}
    for name, answer in answers.items():
        recording = {
            "format": 1,
            "instruction": f"Go to {name}.",
            "embodiment": EMBODIMENT,
            "answers": [answer],
        }
        write_json(tmp_path / "sessions" / name / "session.json", recording)
        Image.new("RGB", (64, 48)).save(tmp_path / "sessions" / name / "0000.png")
    return tmp_path / "sessions"


def mark_sessions(option, *paths):
    assert main(["mark", option, *map(str, paths)]) == 0


def test_import_without_successful_session_is_rejected(sessions, tmp_path):
    mark_sessions("--success", sessions / "d")
    with pytest.raises(
        InputError, match=r"3 stopped and are unmarked or failed, and 1 did not.*prospect mark"
    ):
        create_job(sessions, tmp_path)


def test_import_mixed_sessions_takes_only_successful_ones(sessions, tmp_path, capsys):
    mark_sessions("--success", sessions / "a", sessions / "b")
    mark_sessions("--failure", sessions / "b")
    assert [row.instruction for row in run_import(sessions, tmp_path)] == ["Go to a."]
    capsys.readouterr()
    assert main(["inspect", str(sessions), "--json"]) == 0
    expected = {
        "kind": "sessions",
        "sessions": 4,
        "successful": 1,
        "failed": 1,
        "unmarked": 1,
        "unfinished": 1,
    }
    assert json.loads(capsys.readouterr().out) == expected


def test_mark_directory_keeps_existing_marks(sessions, tmp_path):
    mark_sessions("--failure", sessions / "b")
    mark_sessions("--success", sessions)
    assert [row.episode_id for row in run_import(sessions, tmp_path)] == ["a", "c"]


def test_mark_with_wrong_path_writes_nothing(sessions, capsys):
    assert main(["mark", "--success", str(sessions / "a"), str(sessions / "typo")]) == 2
    assert "typo has no session.json" in capsys.readouterr().err
    assert not list(sessions.rglob("outcome.json"))


def test_import_non_boolean_mark_is_rejected(sessions, tmp_path):
    write_json(sessions / "a/outcome.json", {"success": "no"})
    with pytest.raises(InputError, match=r"a/outcome\.json is not in the expected format"):
        create_job(sessions, tmp_path)


def test_fingerprint_is_unchanged_only_if_all_stopped_sessions_are_successful(sessions, tmp_path):
    legacy_checksum = hash_json({path.name: hash_file(path / "session.json") for path in sessions.iterdir()})
    mark_sessions("--success", sessions)
    assert create_job(sessions, tmp_path).get_fingerprint_inputs()["annotations"] == legacy_checksum
    mark_sessions("--failure", sessions / "b")
    assert create_job(sessions, tmp_path).get_fingerprint_inputs()["annotations"] != legacy_checksum
