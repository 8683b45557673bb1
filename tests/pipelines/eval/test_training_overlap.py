"""A result's overlap with its checkpoint's training data, and how reports show it."""

import csv
import json

import pytest

from pipelines.cli import main
from pipelines.data.training_data import EpisodeKey, SceneKey, TrainingData
from pipelines.eval.overlap import compute_overlap, merge_overlaps
from pipelines.eval.storage import METADATA_FILE
from tests.pipelines.eval.scripted import (
    EPISODES,
    get_cli_error,
    get_cli_json,
    roll_out_actions,
    score_rows,
    store_result,
)
from tests.support import load_json

SCENE = SceneKey("checksum")
START = 1.0, 0.0, 2.0, 0.5
EPISODE = EpisodeKey.from_episode("Walk to the door.", SCENE, START)


def count_overlap(training_episodes, episode=EPISODE, gaps=()):
    overlap = compute_overlap(TrainingData.from_episodes(training_episodes, gaps), [("1", "scene", episode)])
    return overlap.count_overlap([("1", "scene")])


@pytest.mark.parametrize(
    ("instruction", "scene", "start", "expected"),
    [
        ("Walk to the door.", SCENE, START, (1, 1)),
        ("walk to  the door. ", SCENE, (1.0001, 0.1, 2.0, 3.0), (1, 1)),
        ("Walk to the sofa.", SCENE, START, (0, 1)),
        ("Walk to the door.", SCENE, (1.5, 0.0, 2.0, 0.5), (0, 1)),
        ("Walk to the door.", SCENE, (1.0, 3.0, 2.0, 0.5), (0, 1)),
        ("Walk to the door.", SceneKey("other"), START, (0, 0)),
        ("Walk to the door.", SCENE, None, (1, 1)),
        ("Walk to the door.", SceneKey(), START, (1, 1)),
        ("Walk to the door.", SceneKey(), None, (None, None)),
        ("Walk to the sofa.", SceneKey(), None, (0, None)),
    ],
)
def test_compute_overlap_matches_episodes_and_scenes_by_content(instruction, scene, start, expected):
    counts = count_overlap([EpisodeKey.from_episode(instruction, scene, start)])
    assert (counts["episodes"], counts["scenes"]) == expected
    assert bool(counts["gaps"]) == (None in expected)


def test_gap_in_training_data_makes_only_unmatched_episodes_unknown():
    assert count_overlap([EPISODE], gaps=["gap"])["episodes"] == 1
    counts = count_overlap([EPISODE._replace(scene=SceneKey("other"))], gaps=["gap"])
    assert (counts["episodes"], counts["episodes_found"], counts["gaps"]) == (None, 0, ["gap"])


def test_public_scans_match_by_id_without_their_files():
    imported = SceneKey.from_file("hm3d/00800-TEEsavR23oF/TEEsavR23oF.glb", None)
    assert imported.is_same(SceneKey.from_file("hm3d/train/00800-TEEsavR23oF/TEEsavR23oF.basis.glb", None))
    assert imported.is_same(SceneKey.from_file("mp3d/17DRP5sb8fy/17DRP5sb8fy.glb", None)) is False
    assert (
        SceneKey.from_file("houses/00000.glb", None).is_same(SceneKey.from_file("houses/00000.glb", None))
        is None
    )


def test_merged_seeds_are_exact_only_if_all_are():
    assert merge_overlaps([count_overlap([]), count_overlap([EPISODE])])["episodes"] == 1
    merged = merge_overlaps([count_overlap([], gaps=["gap"]), count_overlap([EPISODE])])
    assert (merged["episodes"], merged["episodes_found"]) == (None, 1)


@pytest.fixture
def results_root(tmp_path, simulator):
    """Three evaluations of two episodes. `seen` was trained on one of them, and `old` records no overlap."""
    table = score_rows([roll_out_actions(simulator, "S", id=episode_id) for episode_id in "12"])
    stages = {"seen": "day", "dark": "night", "old": "day"}
    outputs = {
        name: store_result(tmp_path / name / "0", table, lighting=lighting, episodes="same")
        for name, lighting in stages.items()
    }
    overlap = {"episodes": {"1": True, "2": False}, "scenes": {EPISODES[0].scene: True}, "gaps": []}
    for name in "seen", "dark":
        path = outputs[name] / METADATA_FILE
        path.write_text(json.dumps(load_json(path) | {"overlap": overlap}))
    summary = {"evals": {name: {} for name in outputs}, "outputs": outputs, "out_of_date": ["old"]}
    (tmp_path / "summary.json").write_text(json.dumps(summary, default=str))
    return tmp_path


def test_report_states_overlap_in_every_table(results_root, capsys):
    suffixes = "md", "tex", "csv", "html"
    assert (
        main(
            [
                "report",
                str(results_root),
                "--videos=0",
                *(f"--out={results_root}/report.{suffix}" for suffix in suffixes),
            ]
        )
        == 0
    )
    documents = [(results_root / f"report.{suffix}").read_text() for suffix in ("md", "tex", "html")]
    records = list(csv.DictReader((results_root / "report.csv").read_text("utf-8-sig").splitlines()))
    titles = {record["Table"] for record in records}
    assert titles == {"Results", "Comparison", "Lighting", "Endings", "By horizon", "By scene"}
    for document in [capsys.readouterr().out, *documents]:
        assert document.count("Seen scenes") == len(titles)
        assert "seen, dark: EVALUATED ON TRAINING EPISODES" in document
    assert {(record["Result"], record["Seen episodes"], record["Seen scenes"]) for record in records} == {
        ("seen", "1", "1"),
        ("dark", "1", "1"),
        ("old (out of date)", "unknown", "unknown"),
    }
    episodes = get_cli_json(capsys, "report", results_root / "seen", "--table=episodes")["by_episode"]
    assert [(episode["seen_episode"], episode["seen_scene"]) for episode in episodes] == [
        (True, True),
        (False, True),
    ]


def test_leaderboard_lists_training_episodes_as_violation(results_root, capsys):
    submission = get_cli_json(
        capsys, "leaderboard", "r2r", results_root / "seen", "--out", results_root / "predictions.json"
    )
    assert submission["training_overlap"]["episodes"] == 1
    assert "the checkpoint was trained on 1 of the episodes" in submission["violations"]


def test_report_and_inspect_mark_out_of_date_stages(results_root, capsys):
    entries = get_cli_json(capsys, "report", results_root)["results"]
    assert [entry["out_of_date"] for entry in entries] == [False, False, True]
    assert get_cli_json(capsys, "inspect", results_root)["old"]["out_of_date"] is True
    assert get_cli_json(capsys, "report", results_root, "--name=old")["name"] == "old (out of date)"


@pytest.mark.parametrize("name", ["summary.json", f"seen/0/{METADATA_FILE}"])
def test_out_does_not_overwrite_file_of_run(results_root, capsys, name):
    assert "would overwrite" in get_cli_error(capsys, "report", results_root, "--out", results_root / name)
