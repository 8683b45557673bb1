"""Episodes that would be rolled out incorrectly are rejected when their file is read."""

import json
import math

import pytest

from navigation.episodes import read_episodes
from prospect.errors import InputError
from tests.support import DATA, get_public_path, load_json

CASES = DATA / "cases/scenes"
RECORD = load_json(CASES / "twofloor.json")["episodes"][0]


def write_records(tmp_path, *changes):
    records = [RECORD | {"episode_id": number} | fields for number, fields in enumerate(changes, 1)]
    path = tmp_path / "episodes.json"
    path.write_text(json.dumps({"episodes": records}))
    return path


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("wxyz.json", "episode 1: its start_rotation is not about the vertical axis"),
        ("empty.json", "episode 1: its instruction is empty, and must have at least 1 visible character"),
        ("surrogate.json", r"episode 1: its instruction has the unpaired surrogate U\+D83D"),
        ("huge.json.gz", r"episode 1: its instruction has [\d,]+ characters, and the limit is 10,000"),
        ("discrete_r2r.json", "is discrete R2R.*VLN-CE release"),
    ],
)
def test_read_episodes_invalid_file_names_episode_and_cause(name, message):
    with pytest.raises(InputError, match=f"(?s){name}.*{message}"):
        read_episodes(CASES / name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start_rotation": [1, 0, 0, 0]}, "tilts by 180 degrees"),
        ({"start_rotation": [0, 0, math.sin(0.5), math.cos(0.5)]}, "tilts by 57 degrees"),
        ({"start_rotation": [0, 0, 0, 0]}, "all zeros"),
        ({"instruction": {"instruction_text": " \n\u200b\ufeff\u3164\x00"}}, "is empty"),
        ({"instruction": {"instruction_text": "a" * 10_001}}, "10,001 characters"),
        ({"scene_id": "\udc80.glb"}, "scene_id has the unpaired surrogate"),
        ({"episode_id": "2\ud83d"}, "episode_id has the unpaired surrogate"),
    ],
    ids=["wxyz identity", "about z", "zeros", "invisible", "long", "scene id", "episode id"],
)
def test_read_episodes_invalid_record_is_rejected(tmp_path, fields, message):
    with pytest.raises(InputError, match=f"episode 2.*{message}") as error:
        read_episodes(write_records(tmp_path, {}, fields))
    assert b"episode 1" not in str(error.value).encode()


def test_read_episodes_unusual_valid_records_are_read(tmp_path):
    texts = ["\u0c0e\u0c21\u0c2e" * 3333, "\U0001f448", '"scan": "heading":']
    changes = [{"instruction": {"instruction_text": text}} for text in texts]
    episodes = read_episodes(write_records(tmp_path, *changes, {"start_rotation": [1e-4, 2, 0, 2]}))
    assert [episode.instruction for episode in episodes[:3]] == texts
    assert episodes[3].start[3] == pytest.approx(math.pi / 2)


def test_read_episodes_invalid_record_of_excluded_language_is_ignored(tmp_path):
    path = write_records(tmp_path, {}, {"instruction": {"instruction_text": "", "language": "hi-IN"}})
    assert [episode.id for episode in read_episodes(path, languages=["en"])] == ["1"]


def test_read_episodes_discrete_rxr_is_named(tmp_path):
    record = {"instruction_id": 1, "scan": "a", "path": ["b", "c"], "heading": 0.5, "instruction": "Go."}
    (tmp_path / "rxr.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match="is discrete RxR"):
        read_episodes(tmp_path / "rxr.jsonl")


@pytest.mark.parametrize(("name", "count"), [("v1/val_seen_first60", 60), ("v1-3/test", 3408)])
def test_read_episodes_real_r2r_is_read_completely(name, count):
    assert len(read_episodes(get_public_path(f"r2r/{name}.json.gz"))) == count
