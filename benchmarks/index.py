"""`prospect train` starting and resuming on the index of a full-scale run, with tiny frames and latents."""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from benchmarks.input import build_trajectory_row
from benchmarks.process_monitor import MonitoredCommand
from model.card import Card
from pipelines.config.loader import load_recipe
from pipelines.config.stages.cache import Cache
from pipelines.core.outputs import Manifest, Output, hash_files
from pipelines.core.sharding import SHARD_ITEMS
from pipelines.dagger.trajectories import SCHEMA, TABLE_FILE
from pipelines.data.frame_datasets import finalize_table, store_rows
from pipelines.teacher_cache.latents import LatentStore
from prospect.images import encode_image

TRAJECTORY_COUNT = 180_000
TURN_COUNTS = (12, 17, 22)
SMALL_MODEL_OVERRIDES = (
    "model.grid=1",
    "model.backbone.vision.hidden_size=16",
    "embodiment.camera={width: 8, height: 6}",
)


def run(_: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        turn_count = _write_dataset(root)
        settings = [
            *SMALL_MODEL_OVERRIDES,
            "steps=100000",
            "windows=128",
            "snapshot_every=1",
            f"--out={root}",
        ]
        command = ["train", "--recipe=demo", f"--trajectories={root / 'trajectories'}", *settings]

        def train_until_next_snapshot() -> MonitoredCommand:
            existing_snapshots = set(root.glob("train/*/*/step-*"))
            return MonitoredCommand.run(
                *command, interrupt=lambda: bool(set(root.glob("train/*/*/step-*")) - existing_snapshots)
            )

        first_run = train_until_next_snapshot()
        resumed_run = train_until_next_snapshot()
    if not any(line.startswith("Resuming") for line in resumed_run.lines):
        raise SystemExit("The second run did not resume.")
    return {
        "trajectories": TRAJECTORY_COUNT,
        "turns": turn_count,
        "seconds_to_first_step": first_run.seconds,
        "seconds_to_resume": resumed_run.seconds,
        "largest_process_mb": max(map(max, first_run.peaks + resumed_run.peaks)),
    }


def _write_dataset(root: Path) -> int:
    """Write trajectories and latents in shards of the stages' default sizes, and return the turn count."""
    recipe = load_recipe("demo", SMALL_MODEL_OVERRIDES)
    assert recipe.model
    card = Card.from_model(recipe.model, recipe.embodiment)
    trajectory_directory = root / "trajectories"
    lengths = list(itertools.islice(itertools.cycle(TURN_COUNTS), TRAJECTORY_COUNT))
    image = encode_image(np.zeros((6, 8, 3), np.uint8), "png")
    # The last frame is unique, so that each trajectory has a distinct key.
    trajectories = (
        (build_trajectory_row(length), [image] * length + [image + b"%d" % index])
        for index, length in enumerate(lengths)
    )
    shards = [
        store_rows(trajectory_directory, SCHEMA, itertools.islice(trajectories, SHARD_ITEMS))
        for _ in lengths[::SHARD_ITEMS]
    ]
    finalize_table(trajectory_directory / TABLE_FILE, shards)
    manifest_fields: dict[str, Any] = {
        "made_from": card.get_fingerprint_fields(),
        "files": hash_files(trajectory_directory),
        "result": {},
        "seconds": 0,
    }
    manifest = Manifest(product="trajectories", fingerprint="", source=None, **manifest_fields)
    Output(trajectory_directory, manifest).write_manifest()

    latents = LatentStore(card.model, root / "latents" / card.teachers)
    keys = pa.concat_tables(shards)["frames"].to_pylist()
    batch_size = Cache(kind="cache").batch
    latents_by_length = {length: (torch.ones(length + 1, 1, 16),) * 2 for length in TURN_COUNTS}
    for start in range(0, TRAJECTORY_COUNT, batch_size):
        latents.add_latents(
            keys[start : start + batch_size],
            (latents_by_length[length] for length in lengths[start : start + batch_size]),
        )
    return sum(lengths)
