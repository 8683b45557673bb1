"""Training's input at the paper's size, from stored JPEGs and latents to batches. Also the cache's size."""

import argparse
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import INSTRUCTION, build_model_config, generate_frames, get_hardware_name
from benchmarks.train import TURN_COUNTS
from infra.storage.files import list_files, remove_directory
from infra.storage.paths import resolve_path
from model.card import Card
from model.cost import CostModel
from pipelines.config.stages.train import Train
from pipelines.dagger.trajectories import SCHEMA, TABLE_FILE
from pipelines.data.frame_datasets import finalize_table, store_rows
from pipelines.teacher_cache.latents import LatentStore
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.spec import TrainingSpec
from prospect.embodiment import Embodiment
from prospect.images import encode_image

SHARD_COUNT = 8
STEP_COUNT = 30
WINDOW_COUNT = 16
"""16 windows are one rank's shard of a step in the paper's recipe."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        root = resolve_path(arguments.root or temporary) / uuid.uuid4().hex
        try:
            return _measure_loading(root)
        finally:
            remove_directory(root)


def _measure_loading(root: Path) -> dict[str, Any]:
    card = Card.from_model(build_model_config("paper"), Embodiment())
    lengths = TURN_COUNTS * SHARD_COUNT
    clips = [
        [encode_image(frame, "jpeg") for frame in generate_frames("paper", length + 1, index)]
        for index, length in enumerate(lengths)
    ]
    table = store_rows(root, SCHEMA, zip(map(build_trajectory_row, lengths), clips, strict=True))
    finalize_table(root / TABLE_FILE, [table])
    keys = table["frames"].to_pylist()
    widths = (1152, 768)
    for start in range(0, len(keys), len(TURN_COUNTS)):
        semantic, spatial = (
            [torch.randn(length + 1, 196, width).bfloat16() for length in TURN_COUNTS] for width in widths
        )
        LatentStore(card.model, root / "latents").add_latents(
            keys[start:][: len(TURN_COUNTS)], zip(semantic, spatial, strict=True)
        )

    stage = Train(kind="train", trajectories=[str(root)], windows=WINDOW_COUNT, row_tokens=2048)
    loader = TrainingDataLoader.open(
        TrainingSpec(
            stage, card, 0, STEP_COUNT, [root], [], root / "latents", start=None, output_directory=root
        )
    )
    loader.load_batches(0, 0, 1)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    for _ in loader.iterate_steps(0, 0, 1):
        pass
    seconds = time.perf_counter() - start_time
    cpu_seconds = time.process_time() - start_cpu_time
    cost = CostModel(card.model, card.embodiment.camera)
    specs = [spec for step in range(STEP_COUNT) for spec in loader.select_samples(step)]
    spatial_bytes = cost.count_latent_bytes(semantic=False)
    jpeg_bytes = sum(map(len, clips[0])) / len(clips[0])
    turn_count = sum(len(spec.turns) for spec in specs)
    frame_count = turn_count + sum(len(card.model.select_keyframes(spec.turns.start)) for spec in specs)
    semantic_bytes = (cost.count_latent_bytes(semantic=True) - spatial_bytes) * turn_count
    stored_bytes = frame_count * jpeg_bytes + (frame_count + len(specs)) * spatial_bytes + semantic_bytes
    cache_bytes = sum(path.stat().st_size for path in list_files(root / "latents"))
    return {
        "hardware": get_hardware_name(),
        "stored_mb_per_cpu_second": stored_bytes / cpu_seconds / 1e6,
        "stored_mb_per_second": stored_bytes / seconds / 1e6,
        "windows_per_second": len(specs) / seconds,
        "cache_mb_per_frame": cache_bytes / sum(map(len, clips)) / 1e6,
        "cache_mb_per_turn": cache_bytes / sum(lengths) / 1e6,
    }


def build_trajectory_row(turn_count: int) -> dict[str, Any]:
    """Return a trajectory table's row of `turn_count` identical turns, without its frames."""
    chunks = [[1, 1, 2, 1]] * turn_count
    return {
        "instruction": INSTRUCTION,
        "usable": True,
        "turns": turn_count,
        "executed": chunks,
        "expert": chunks,
    }
