"""Importing trajectory directories, reading question files, and their summaries in `prospect inspect`."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from infra.storage.tables import read_table
from model.agent import Agent
from model.config import ModelConfig
from navigation.episodes import read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.cli import main
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.dagger import trajectories
from pipelines.dagger.formats import Entry, read_folder
from pipelines.dagger.import_worker import ImportItem, ImportWorker
from pipelines.data.frame_datasets import FrameDataset
from pipelines.data.frames import decode_frames
from pipelines.data.session_recordings import find_recordings, read_recording
from pipelines.vqa.annotations import Conversation, read_questions
from pipelines.vqa.media import read_frames
from prospect.embodiment import Camera, Embodiment
from tests.model.tiny import TinyModel
from tests.pipelines.commands import read_result, run_in_process
from tests.pipelines.in_process import use_in_process_workers
from tests.pipelines.miniature_data import generate_grey_frames, write_frames, write_json, write_video
from tests.pipelines.serve.robots import make_random_checkpoint, record_sessions
from tests.support import DATA, FORWARD, RIGHT, STOP, get_public_path, load_json

pytestmark = pytest.mark.usefixtures("in_process_workers")

EMBODIMENT = {"turn": 15, "camera": {"width": 64, "height": 48}}
ACTION_COUNTS = [1, 31, 32, 33, 64, 87]


def write_recipe(directory, stages, **fields):
    write_json(directory / "recipe.yaml", {"stages": stages, "resources": {"gpus": 0}, **fields})
    return directory / "recipe.yaml"


def build_import_stage(directory, **fields):
    return {"kind": "import", "folder": str(directory), "embodiment": EMBODIMENT} | fields


def write_trajectory_directory(directory, action_lists, first_number=0):
    annotations = [
        {"id": i, "video": f"run {i}", "instruction": "Go.", "actions": actions}
        for i, actions in enumerate(action_lists)
    ]
    write_json(directory / "annotations.json", annotations)
    for annotation in annotations:
        write_frames(
            directory / annotation["video"] / "rgb",
            generate_grey_frames(len(annotation["actions"])),
            first_number,
        )
    return directory


def read_frame_indices(dataset, row):
    return (dataset.read_frames(row["frames"]).mean((1, 2, 3)) / 2).round().tolist()


@pytest.fixture(scope="module")
def random_actions():
    """An annotation's `actions` for each of `ACTION_COUNTS`."""
    rng = np.random.default_rng(0)
    return [[-1, *rng.integers(1, 4, count - 1).tolist()] for count in ACTION_COUNTS]


@pytest.fixture(scope="module")
def imported_datasets(tmp_path_factory, random_actions):
    directory = tmp_path_factory.mktemp("robot")
    stages = {
        # The frame numbers pass 999, where lexicographic order differs from numeric order.
        "lengths": build_import_stage(
            write_trajectory_directory(directory / "lengths", random_actions, first_number=990)
        ),
        "from0": build_import_stage(
            write_trajectory_directory(directory / "from0", [[-1, 3, 1, 1]], first_number=0)
        ),
        "from1": build_import_stage(
            write_trajectory_directory(directory / "from1", [[-1, 3, 1, 1]], first_number=1)
        ),
    }
    with use_in_process_workers():
        outputs = run_in_process("run", write_recipe(directory, stages), out=directory / "out")
    columns = ["turns", "executed", "expert", "instruction"]
    return {name: FrameDataset.open([path], columns) for name, path in outputs.items()}


def test_import_any_length_supervises_each_action_once_with_one_stop(random_actions, imported_datasets):
    dataset = imported_datasets["lengths"]
    tiny = TinyModel()
    for actions, row in zip(random_actions, dataset.table.to_pylist(), strict=True):
        samples = [
            tiny.prompt_builder.build_window_sample(
                row["instruction"], window, row["executed"], row["expert"]
            )
            for window in tiny.config.split_windows(row["turns"])
        ]
        target_actions = [
            tiny.prompt_builder.actions.index(token) for sample in samples for token in sample.targets
        ]
        assert target_actions == [*actions[1:], STOP]
        assert read_frame_indices(dataset, row) == [*range(0, len(actions), 4), len(actions) - 1]


@pytest.mark.parametrize("name", ["from0", "from1"])
def test_import_first_frame_number_does_not_change_result(imported_datasets, name):
    row = imported_datasets[name].get_row(0)
    assert row["expert"] == [[RIGHT, FORWARD, FORWARD, STOP]]
    assert read_frame_indices(imported_datasets[name], row) == [0, 3]


@pytest.mark.integration
def test_import_recorded_sessions_stores_successful_ones(tmp_path):
    recorded = record_sessions(
        Agent.load(make_random_checkpoint(tmp_path / "model", stops=True)), tmp_path / "sessions"
    )
    assert main(["mark", "--success", str(recorded.directory)]) == 0
    stopped_session = next(
        path for path in find_recordings(recorded.directory) if read_recording(path).is_stopped_by_model
    )
    shutil.copytree(
        stopped_session, recorded.directory / "unmarked", ignore=shutil.ignore_patterns("outcome.json")
    )
    stage = build_import_stage(
        recorded.directory, embodiment={"turn": 15, "camera": {"width": 40, "height": 30}}
    )
    output_directory = run_in_process("run", write_recipe(tmp_path, {"mine": stage}), out=tmp_path / "out")[
        "mine"
    ]
    dataset = FrameDataset.open([output_directory], ["expert", "instruction"])
    rows = dataset.table.to_pylist()
    actual_sessions = [(row["instruction"], list(map(tuple, row["expert"]))) for row in rows]
    assert actual_sessions == [(recorded.instruction, recorded.chunks)] * 2
    expected_frames = recorded.frames[: len(recorded.chunks) + 1]
    assert any(np.array_equal(dataset.read_frames(row["frames"]), expected_frames) for row in rows)
    result = read_result(output_directory)
    assert result["unfinished"] == result["unsuccessful"] == 1


@pytest.mark.integration
def test_import_without_frames_renders_released_frames(lab, paper, tmp_path):
    shutil.copy(lab[0] / "trajectory_data/R2R/annotations.json", tmp_path)
    outputs = run_in_process(
        "run", "paper", *lab[1], f"stages.r2r.folder={tmp_path}", "--only=r2r", out=tmp_path / "out"
    )
    rendered = FrameDataset.open([outputs["r2r"]], ["expert"])
    released = FrameDataset.open([paper["r2r"]], ["expert"])
    assert rendered.table["expert"] == released.table["expert"]
    for index in range(3):
        actual_frames = rendered.read_frames(rendered.get_row(index)["frames"]).astype(float)
        expected_frames = released.read_frames(released.get_row(index)["frames"]).astype(float)
        assert abs(actual_frames - expected_frames).mean() < 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.r2r.embodiment.turn=30", "Replayed with 30 degree turns, only 0 of 3"),
        ("stages.r2r.episodes=envdrop_train", "reach their goals"),
        ("stages.r2r.embodiment.camera.width=320", "is 640 x 480, but the declared camera is 320 x 480"),
        ("stages.r2r.embodiment.turn=null", "must declare `turn` and `camera`"),
        ("stages.rxr.embodiment.camera.elevation=0.88", "rxr is of another robot than r2r"),
        ("stages.envdrop.episodes=null", "no episode of their id to render them from"),
        ("data.rxr_val.languages=fr", "has no episodes in fr. It has en-IN, en-US, hi-IN."),
    ],
)
@pytest.mark.integration
def test_import_data_that_contradicts_settings_is_rejected(lab, tmp_path, capsys, override, message):
    assert main(["run", "paper", *lab[1], override, f"--out={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.integration
def test_plan_import_with_frames_needs_no_scenes(lab, capsys):
    assert main(["plan", "paper", *lab[1], "data.r2r_train.scenes=nowhere", "--only=r2r"]) == 0
    assert "Every input is in place" in capsys.readouterr().out


@pytest.mark.parametrize("actions", [[3, 1], [-1, 0, 1], [-1, 4], []])
def test_import_invalid_actions_are_rejected(tmp_path, capsys, actions):
    assert (
        main(
            [
                "plan",
                str(
                    write_recipe(
                        tmp_path,
                        {"mine": build_import_stage(write_trajectory_directory(tmp_path, [actions]))},
                    )
                ),
            ]
        )
        == 2
    )
    assert "actions must be -1, then only 1, 2 and 3" in capsys.readouterr().out


def test_import_truncated_frame_is_named_in_error(tmp_path, capsys):
    path = write_trajectory_directory(tmp_path, [[-1, 1]]) / "run 0/rgb/001.jpg"
    path.write_bytes(path.read_bytes()[:-30])
    assert (
        main(
            [
                "run",
                str(write_recipe(tmp_path, {"mine": build_import_stage(tmp_path)})),
                f"--out={tmp_path}/out",
            ]
        )
        == 2
    )
    assert "001.jpg is not a complete image" in capsys.readouterr().err


def test_listing_finds_released_r2r_annotation_file(tmp_path, capsys):
    write_trajectory_directory(tmp_path, [[-1, 3, 1, 1]])
    expected = read_folder(tmp_path, Embodiment())
    released_file = (tmp_path / "annotations.json").rename(tmp_path / "annotations_v1-3.json")
    actual = read_folder(tmp_path, Embodiment())
    assert (list(actual.entries), actual.checksum) == (list(expected.entries), expected.checksum)
    assert (
        inspect_path(tmp_path, capsys)["with_frames"]
        == inspect_path(released_file, capsys)["with_frames"]
        == 1
    )


def test_listing_prefers_annotations_json_to_versioned_file(tmp_path):
    write_trajectory_directory(tmp_path, [[-1, 3, 1, 1]])
    write_json(tmp_path / "annotations_v1-3.json", [])
    assert len(read_folder(tmp_path, Embodiment()).entries) == 1


def render_items(output_directory, should_crash=lambda _: False):
    """Import three trajectories without frames. `should_crash(poses)` kills the simulator in a render."""
    ground_truth = load_json(DATA / "habitat/gt_r2r.json.gz")
    items = []
    for key, episode in enumerate(read_episodes(DATA / "habitat/episodes.json.gz")[1:4]):
        entry = Entry(episode.id, "", ["Go."], bytes(ground_truth[episode.id]["actions"]), 0, [])
        items.append(
            ImportItem(key, entry, EpisodeTask("set", episode, DATA / "habitat/scenes/house/house.glb"))
        )
    call_backend = Simulator._call_backend
    simulators = set()

    def call_with_fault(simulator, method, *arguments):
        simulators.add(simulator)
        if method == "render_frames" and should_crash(*arguments):
            os.kill(simulator.process.pid, signal.SIGKILL)
        return call_backend(simulator, method, *arguments)

    worker = ImportWorker(
        "set", Embodiment(**EMBODIMENT), SimulatorSettings(backend="builtin"), output_directory, False
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulator, "_call_backend", call_with_fault)
        try:
            return worker(items)
        finally:
            for simulator in simulators:
                simulator.close()


@pytest.mark.integration
def test_import_restarts_crashed_simulator(tmp_path):
    crashes = [False, True, False]
    actual = render_items(tmp_path / "crashed", lambda _: crashes and crashes.pop())
    assert not crashes
    assert actual == render_items(tmp_path / "expected")
    assert all(actual["usable"].to_pylist())


@pytest.mark.integration
def test_import_reports_trajectory_that_always_crashes(tmp_path):
    episode = read_episodes(DATA / "habitat/episodes.json.gz")[2]
    table = render_items(tmp_path, lambda poses: poses[0] == episode.start)
    assert table["outcome"].to_pylist() == ["stopped", "simulator_failure", "stopped"]
    summary = trajectories.finalize_trajectories(tmp_path, [table])
    assert summary["usable"] == 2
    assert f"the simulator kept failing on episode {episode.id}" in trajectories.format_trajectory_summary(
        summary
    )


def test_read_frames_samples_video_evenly_from_first_to_last_frame(tmp_path):
    path = tmp_path / "clip.mp4"
    write_video(path, generate_grey_frames(91))
    frames = decode_frames(read_frames(path, 4, Camera(width=20, height=10)))
    assert frames.shape == (4, 10, 20, 3)
    assert frames.mean((1, 2, 3)) == pytest.approx([0, 60, 120, 180], abs=3)
    path.write_bytes(path.read_bytes()[:300])
    assert read_frames(path, 4, Camera()) == []


def test_read_frames_skips_depth_maps_beside_colour_frames(tmp_path):
    write_frames(tmp_path, generate_grey_frames(3))
    for number in range(3):
        Image.new("I;16", (64, 48), 3000).save(tmp_path / f"{number:03}.png")
    assert decode_frames(read_frames(tmp_path, 32, Camera())).mean((1, 2, 3)) == pytest.approx(
        [0, 2, 4], abs=0.6
    )


def test_read_questions_parses_original_scanqa_format():
    path = get_public_path("scanqa/ScanQA_v1.0_val.json")
    record = json.loads(path.read_text())[0]
    expected = Conversation((record["scene_id"],), [(record["question"], record["answers"][0])])
    assert next(read_questions(path)) == expected


def inspect_path(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "r2r/v1-3/val_unseen.json.gz",
            {"episodes": 1839, "scenes": 11, "mean_words": 26.6, "paths_lack_their_ends": False},
        ),
        ("r2r/v1-3/val_unseen_gt.json.gz", {"episodes": 1839, "mean_actions": 57.3}),
        ("r2r/v1-3/test.json.gz", {"episodes": 3408, "scenes": 18, "mean_words": 26.5, "with_goals": 0}),
        ("r2r/v1-2/val_unseen.json.gz", {"episodes": 1839, "scenes": 11}),
        ("r2r/v1-2/val_unseen_gt.json.gz", {"episodes": 1839, "mean_actions": 54.6}),
        (
            "r2r/v1/val_seen_first60.json.gz",
            {"episodes": 60, "scenes": 18, "mean_words": 32.7, "paths_lack_their_ends": True},
        ),
        (
            "rxr/val_unseen_guide.json.gz",
            {"episodes": 53, "scenes": 5, "languages": {"en-IN": 35, "en-US": 18}},
        ),
        ("rxr/val_unseen_guide.json.gz", {"mean_words": 94.3, "mean_reference_path": 15.05}),
        ("rxr/val_unseen_guide_gt.json.gz", {"episodes": 53, "mean_actions": 92.2}),
        ("scanqa/ScanQA_v1.0_val.json", {"questions": 4675, "scenes": 71, "mean_words": 8.8}),
    ],
)
def test_inspect_public_file_reports_published_counts(capsys, name, expected):
    summary = inspect_path(get_public_path(name), capsys)
    for key, value in expected.items():
        assert summary[key] == (pytest.approx(value, abs=0.055) if isinstance(value, float) else value)


@pytest.mark.integration
def test_inspect_describes_directories_and_outputs(lab, paper, capsys):
    assert inspect_path(lab[0] / "trajectory_data/RxR", capsys)["with_frames"] == 3
    assert inspect_path(lab[0] / "trajectory_data/EnvDrop/annotations.json", capsys)["without_frames"] == 3
    assert inspect_path(lab[0] / "co-training_data/MMC4-core", capsys) == {
        "kind": "documents",
        "documents": 1,
        "images": 3,
    }
    assert inspect_path(paper["dagger"], capsys)["trajectories"] == len(
        read_table(paper["dagger"] / "trajectories.parquet")
    )
    assert ModelConfig(**inspect_path(paper["train2"].parent, capsys)["model"]).grid == 3


def test_inspect_episode_file_with_word_locations_is_not_ground_truth(tmp_path, capsys):
    content = load_json(DATA / "habitat/episodes.json.gz")
    write_json(tmp_path / "mine.json", content | {"instruction_vocab": {"word_list": ["locations"]}})
    assert inspect_path(tmp_path / "mine.json", capsys)["scenes"] == 1


@pytest.mark.integration
def test_inspect_imports_no_heavy_library(lab):
    program = (
        "import sys, pipelines.cli as c; c.main(sys.argv[1:]); assert not {'torch', 'ray'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, "inspect", lab[0] / "datasets/r2r/train/train.json.gz"]
    assert "episodes" in subprocess.check_output(command, text=True)
