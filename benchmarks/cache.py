"""The teacher cache, from JPEG bytes to Parquet, against one frame at a time."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from benchmarks.common import build_model_config, generate_frames, get_device, get_hardware_name, time_call
from infra.storage.tables import write_table
from model.loading.initialization import init_teachers
from model.modules.spatial import SpatialEncoderState
from model.modules.teachers import Teachers
from pipelines.data.frame_datasets import store_rows
from pipelines.data.frames import decode_frames
from pipelines.teacher_cache.latents import COLUMNS, LatentStore, TeacherCacheWorker
from prospect.images import encode_image

STREAM_COUNT = 16
FRAME_COUNT = 16
"""The stage's default batch, and an R2R trajectory's length."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size)
    clips = [
        [encode_image(frame, "jpeg") for frame in generate_frames(arguments.size, FRAME_COUNT, seed)]
        for seed in range(STREAM_COUNT)
    ]
    with tempfile.TemporaryDirectory() as temporary:
        output_directory = Path(temporary)
        schema = pa.schema({"usable": pa.bool_(), "frames": pa.string()})
        table = store_rows(output_directory, schema, (({"usable": True}, clip) for clip in clips))
        write_table(output_directory / "trajectories.parquet", table)
        keys = table["frames"].to_pylist()
        worker = TeacherCacheWorker.load(
            config, [output_directory], output_directory / "product", str(get_device())
        )
        teachers = init_teachers(config).to(get_device())
        baseline_store = LatentStore(config, output_directory / "baseline")

        def run_baseline(clip_count: int) -> None:
            baseline_store.add_latents(
                keys[:clip_count], [encode_frame_by_frame(teachers, clip) for clip in clips[:clip_count]]
            )

        _, warm_up_seconds = time_call(worker, keys)
        _, seconds = time_call(worker, keys)
        run_baseline(1)
        _, baseline_seconds = time_call(run_baseline, STREAM_COUNT)
        product_store = LatentStore(config, output_directory / "product")
        pairs = (
            [torch.stack(store.read(key, column, turns)).float() for store in (product_store, baseline_store)]
            for key in keys
            for column, turns in zip(COLUMNS, (range(1, FRAME_COUNT), range(FRAME_COUNT)), strict=True)
        )
        similarity = min(float(torch.cosine_similarity(a, b, dim=-1).mean()) for a, b in pairs)
    min_similarity = 0.9999 if config.precision == "float32" else 0.99
    if similarity < min_similarity:
        raise SystemExit(
            f"The product's and the baseline's latents have a cosine similarity of only {similarity}."
        )
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "frames_per_second": STREAM_COUNT * FRAME_COUNT / seconds,
        "warm_up_s": warm_up_seconds,
        "baseline_frames_per_second": STREAM_COUNT * FRAME_COUNT / baseline_seconds,
        "speedup": baseline_seconds / seconds,
    }


@torch.no_grad()
def encode_frame_by_frame(teachers: Teachers, clip: list[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the semantic and spatial latents [frames, tokens, width] of the JPEG images in `clip`."""
    states: list[SpatialEncoderState | None] = [None]
    semantic = []
    spatial = []
    for image in clip:
        frame = torch.from_numpy(decode_frames([image])).to(get_device())
        features, states = teachers.spatial(frame, states)
        semantic.append(teachers.encode_semantic(frame).cpu())
        spatial.append(features.cpu())
    return torch.cat(semantic), torch.cat(spatial)
