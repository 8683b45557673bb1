import gzip
import json
import math

import pytest

from navigation.episodes import get_ground_truth_path, read_episodes
from navigation.geometry import wrap_angle
from prospect.errors import InputError
from tests.support import DATA, get_public_path, load_json

EPISODES_PATH = DATA / "habitat/episodes.json.gz"


def test_read_episodes_start_yaws_match_habitat():
    runs = load_json(DATA / "habitat/runs.json.gz")["runs"]
    yaws = {str(run["episode_id"]): run["yaws"][0] for run in runs}
    assert all(
        abs(wrap_angle(episode.start[3] - yaws[episode.id])) < 1e-5
        for episode in read_episodes(EPISODES_PATH)
    )


@pytest.mark.parametrize(
    ("name", "count", "scenes"),
    [("r2r/v1-3/val_unseen", 1839, 11), ("r2r/v1-2/val_unseen", 1839, 11), ("rxr/val_unseen_guide", 53, 5)],
)
def test_read_episodes_real_files_attach_ground_truth(name, count, scenes):
    path = get_public_path(f"{name}.json.gz")
    episodes = read_episodes(path, get_ground_truth_path(path))
    assert (len(episodes), len({episode.scene for episode in episodes})) == (count, scenes)
    assert all(math.dist(episode.locations[0], episode.start[:3]) < 0.5 for episode in episodes)


@pytest.mark.parametrize(("episodes", "ground_truth_release"), [("v1-2", "v1-3"), ("v1-3", "v1-2")])
def test_read_episodes_ground_truth_of_another_release_is_rejected(episodes, ground_truth_release):
    with pytest.raises(InputError, match="same release"):
        read_episodes(
            get_public_path(f"r2r/{episodes}/val_unseen.json.gz"),
            get_public_path(f"r2r/{ground_truth_release}/val_unseen_gt.json.gz"),
        )


def test_read_episodes_windows_file_with_string_ids_gives_same_episodes(tmp_path):
    content = load_json(EPISODES_PATH)
    for episode in content["episodes"]:
        episode.update(episode_id=str(episode["episode_id"]), note="mine")
        episode["scene_id"] = "data/scene_datasets/" + episode["scene_id"]
    path = tmp_path / "épisodes 1.json"
    path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_episodes(path) == read_episodes(EPISODES_PATH)


def build_edited_file(**fields):
    content = load_json(EPISODES_PATH)
    content["episodes"][1].update(fields)
    return gzip.compress(json.dumps(content).encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EPISODES_PATH.read_bytes()[:900], "is truncated"),
        (gzip.compress(b'{"episodes": []}'), "has no episodes"),
        (build_edited_file(start_position=[0, 1]), r"episodes\.1\.start_position"),
        (build_edited_file(start_position=[0, 1, math.nan]), "finite"),
        (
            build_edited_file(episode_id=load_json(EPISODES_PATH)["episodes"][0]["episode_id"]),
            "more than once",
        ),
    ],
    ids=["truncated", "empty", "short position", "NaN position", "repeated id"],
)
def test_read_episodes_malformed_file_names_path_and_cause(tmp_path, content, message):
    (tmp_path / "bad.json.gz").write_bytes(content)
    with pytest.raises(InputError, match=rf"(?s)bad\.json\.gz.*{message}"):
        read_episodes(tmp_path / "bad.json.gz")
