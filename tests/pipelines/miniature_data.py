"""A miniature `data/` directory, in the layout that StreamVLN's README describes."""

import gzip
import json
import random
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from navigation.episodes import write_episodes
from navigation.generate.houses import House
from navigation.generate.routes import make_episodes, sample_house_routes
from navigation.simulators import Simulator, SimulatorSettings
from prospect.embodiment import Embodiment
from tests.model.released import VISION, write_cut3r, write_llava
from tests.model.tiny import CUT3R
from tests.support import load_json


class DatasetLayout(NamedTuple):
    episode_file: str
    scene_id: str
    scene_file: str
    trajectory_directory: str | None = None
    first_frame_number: int | None = None
    """None if the dataset is released without frames."""


DATASETS = {
    "r2r": DatasetLayout("r2r/train/train", "mp3d/a/a.glb", "mp3d/a/a.glb", "R2R", 0),
    "rxr": DatasetLayout("rxr/train/train_guide", "mp3d/b/b.glb", "mp3d/b/b.glb", "RxR", 1),
    "envdrop": DatasetLayout("envdrop/envdrop", "mp3d/a/a.glb", "mp3d/a/a.glb", "EnvDrop"),
    "scalevln": DatasetLayout(
        "scalevln/scalevln_subset_150k", "hm3d/00001-c/c.glb", "hm3d/train/00001-c/c.basis.glb", "ScaleVLN"
    ),
    "r2r_val": DatasetLayout("r2r/val_unseen/val_unseen", "mp3d/d/d.glb", "mp3d/d/d.glb"),
    "rxr_val": DatasetLayout("rxr/val_unseen/val_unseen_guide", "mp3d/d/d.glb", "mp3d/d/d.glb"),
}
EPISODE_COUNT = 3


def create_parent(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_json(path, content):
    text = json.dumps(content).encode()
    create_parent(path).write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def write_frames(directory, frames, first_number=0):
    for number, frame in enumerate(frames, first_number):
        Image.fromarray(frame).save(create_parent(directory / f"{number:03}.jpg"), quality=95)


def generate_grey_frames(count, size=(48, 64)):
    """Return `count` uniform frames. Frame `i` has the grey level `2 * i`."""
    return [np.full((*size, 3), 2 * index, np.uint8) for index in range(count)]


def write_video(path, frames):
    with av.open(create_parent(path), "w") as video:
        stream = video.add_stream("mpeg4", rate=10, height=frames[0].shape[0], width=frames[0].shape[1])
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            video.mux(stream.encode(frame))


def build_chat_row(video, *texts, **fields):
    messages = [{"from": ["human", "gpt"][i % 2], "value": text} for i, text in enumerate(texts)]
    return {"id": 1, "video": video, "conversations": messages, **fields}


def write_mmc4_shard(path, numbers):
    """For each number N, a document with the sentence `Text N.` and the image `N.jpg`."""
    documents = (
        {
            "text_list": [f"Text {number}."],
            "image_info": [{"image_name": f"{number}.jpg", "matched_text_index": 0}],
        }
        for number in numbers
    )
    create_parent(path).write_text("\n".join(map(json.dumps, documents)))
    return path


def write_navigation(data_directory):
    with Simulator.start(SimulatorSettings(backend="builtin"), Embodiment()) as simulator:
        for name, layout in DATASETS.items():
            solved_episodes = write_episode_dataset(data_directory, simulator, name, layout)
            if layout.trajectory_directory:
                write_trajectories(data_directory, simulator, name, layout, solved_episodes)


def write_episode_dataset(data_directory, simulator, name, layout):
    """Write a scene and an episode file. Returns the episodes, and leaves the scene loaded."""
    house = House.from_seed(layout.scene_file)
    rng = random.Random(name)
    scene_path = create_parent(data_directory / "scene_datasets" / layout.scene_file)
    scene_path.write_bytes(house.export_glb())
    simulator.load(scene_path)
    solved_episodes = make_episodes(
        simulator, layout.scene_id, sample_house_routes(house, rng), EPISODE_COUNT, rng
    )
    path = create_parent(data_directory / f"datasets/{layout.episode_file}.json.gz")
    write_episodes(path, solved_episodes)
    if name.startswith("rxr"):
        content = load_json(path)
        for episode, language in zip(content["episodes"], ["en-US", "en-IN", "hi-IN"], strict=True):
            episode["instruction"]["language"] = language
        write_json(path, content)
    return solved_episodes


def write_trajectories(data_directory, simulator, name, layout, solved_episodes):
    directory = data_directory / "trajectory_data" / layout.trajectory_directory
    annotations = []
    for number, solved_episode in enumerate(solved_episodes, 1):
        video = f"images/x_{name}_{number:06}"
        episode = solved_episode.episode
        moves = solved_episode.actions[:-1]
        annotations.append(
            {"id": number, "video": video, "instructions": [episode.instruction], "actions": [-1, *moves]}
        )
        if layout.first_frame_number is not None:
            frames = simulator.render_frames([episode.start, *simulator.apply_actions(episode.start, moves)])
            write_frames(directory / video / "rgb", frames, layout.first_frame_number)
    write_json(directory / "annotations.json", annotations)


def write_questions(data_directory):
    root = data_directory / "co-training_data"
    for span, source, video in (
        ("0_30", "academic", "NextQA/1"),
        ("30_60", "academic", "ego4d/2"),
        ("0_30", "youtube", "3"),
    ):
        directory = f"{span}_s_{source}_v0_1"
        write_video(root / f"LLaVA-Video-178K/{directory}/{video}.mp4", generate_grey_frames(40 + len(video)))
        rows = [
            build_chat_row(
                f"{video}.mp4",
                "<image>\nWhat happens?",
                "It dawns.",
                "And then?",
                "Day.",
                data_source=directory,
            )
        ]
        if source == "academic":
            rows.append(build_chat_row("youcook2/absent.mp4", "?", "!", data_source=directory))
        write_json(root / f"LLaVA-Video-178K/{directory}/{span}_s_{source}_oe_v0_1_qa_processed.json", rows)
    write_frames(root / "ScanNet/posed_images/scene0011_00", generate_grey_frames(5, (30, 50)))
    write_json(
        root / "ScanNet/scanqa_annotations.json",
        [build_chat_row("scannet/scene0011_00", "<video>\nWhat colour?", "grey")],
    )
    write_frames(root / "MMC4-core/images", generate_grey_frames(2, (20, 20)))
    images = [
        {"image_name": name, "matched_text_index": sentence_index}
        for name, sentence_index in [("000.jpg", 2), ("gone.jpg", 0), ("001.jpg", 1)]
    ]
    write_json(
        root / "MMC4-core/docs_shard_0_v3.jsonl",
        {"text_list": ["A.", "B.", "C.", "D."], "image_info": images},
    )


def write_miniature_data(data_directory):
    """Write the directory, and return the overrides that fit the `paper` recipes to it and to 2 CPUs."""
    write_navigation(data_directory)
    write_questions(data_directory)
    write_llava(data_directory / "llava", "original")
    write_cut3r(data_directory / "cut3r.pth")
    short_training = {"windows": 4, "steps": 2}
    fields = {
        "data_root": str(data_directory),
        "simulator": {"backend": "builtin"},
        "resources": {"workers": 1, "gpus": 0, "cpus": 2},
        "model": {
            "backbone": {"weights": str(data_directory / "llava"), "vision": VISION},
            "spatial": CUT3R | {"weights": str(data_directory / "cut3r.pth"), "image_size": 64},
            "prediction": {"heads": 1, "head_size": 16},
            "grid": 3,
        },
        "stages": {"train1": short_training, "train2": short_training}
        | {name: {"max_steps": 16} for name in ("dagger", "r2r_unseen", "rxr_unseen")},
    }
    return [f"{key}={json.dumps(value)}" for key, value in fields.items()]
