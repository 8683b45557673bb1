"""A `TrainingSpec` on a few synthetic trajectories, for tests that need a `Trainer` without Ray."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import distributed

from model.card import Card
from pipelines.config.stages.train import Train
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.dagger.trajectories import SCHEMA, TABLE_FILE
from pipelines.data import frame_datasets
from pipelines.teacher_cache.latents import TeacherCacheWorker
from pipelines.train import snapshots
from pipelines.train.spec import TrainingSpec
from prospect.embodiment import Embodiment
from prospect.images import encode_image
from tests.model import tiny

TURN_COUNTS = 2, 3, 4, 2, 3, 4
DEFAULT_SETTINGS = {"steps": 4, "windows": 4, "row_tokens": 1, "learning_rate": 1e-3, "log_every": 1}


def build_spec(directory, config, start=None, turn_counts=TURN_COUNTS, **settings):
    """Write one trajectory for each of `turn_counts`, with its teacher latents, and return the spec."""
    trajectories = directory / "trajectories"
    latents = directory / "latents"
    rows = (build_trajectory(index, turn_count) for index, turn_count in enumerate(turn_counts))
    table = frame_datasets.store_rows(trajectories, SCHEMA, rows)
    frame_datasets.finalize_table(trajectories / TABLE_FILE, [table])
    cache_worker = TeacherCacheWorker.load(config, [trajectories], latents, "cpu")
    cache_worker(table["frames"].to_pylist())
    stage = Train(kind="train", trajectories=[str(trajectories)], **DEFAULT_SETTINGS | settings)
    card = Card.from_model(config, Embodiment())
    return TrainingSpec(
        stage, card, 0, stage.steps, [trajectories], [], latents, start=start, output_directory=directory
    )


def build_trajectory(index, turn_count):
    """Return a trajectory's table row and its encoded frames."""
    images = [encode_image(frame, "png") for frame in tiny.generate_frames(turn_count + 1, index)]
    chunks = [list(map(int, chunk)) for chunk in tiny.generate_chunks(turn_count, index % 2)]
    row = {"instruction": tiny.INSTRUCTIONS[index % 2], "usable": True, "turns": turn_count}
    return row | {"executed": chunks, "expert": chunks}, images


def build_trainer(spec, **settings):
    """Return this rank's `Trainer` for `spec`, with `settings` overriding those of its stage."""
    from pipelines.train.trainer import Trainer  # Only the ranks import DeepSpeed.

    stage = spec.stage.copy_with_overrides(settings)
    return Trainer.from_spec(dataclasses.replace(spec, stage=stage), torch.device("cpu"))


def train_and_export(trainer, checkpoint_directory):
    """Run the remaining updates and export. Return the number of updates. All ranks must call this."""
    update_count = len(list(trainer.iterate_updates()))
    trainer.export_checkpoint(checkpoint_directory)
    return update_count


def run_attempt(spec, snapshot=None, snapshot_step=None):
    """Train and store the output as a worker does, without Ray. Return the snapshot of `snapshot_step`."""
    from pipelines.train.monitor import TrainingMonitor

    trainer = build_trainer(spec)
    if snapshot:
        trainer.restore_snapshot(snapshot)
    monitor = TrainingMonitor.open(spec, trainer.model, trainer.prompt_builder, trainer.step)
    for metrics in trainer.iterate_updates():
        monitor.record_step(trainer.step, metrics)
        if trainer.step == snapshot_step:
            monitor.prepare_snapshot(trainer.step)
            snapshot = write_snapshot(trainer, spec.output_directory / SCRATCH_DIRECTORY)
    trainer.export_checkpoint(spec.output_directory)
    trainer.model.save_optimizer_state()
    return snapshot


def write_snapshot(trainer, directory):
    """Write a snapshot into `directory` and return it. All ranks must call this."""
    path = directory / f"step-{trainer.step}-test"
    rank = distributed.get_rank()
    world_size = distributed.get_world_size()
    with ThreadPoolExecutor(1) as executor:
        snapshots.write_snapshot(path, rank, world_size, trainer.save_snapshot, executor).result()
    distributed.barrier()
    return snapshots.list_complete_snapshots(directory)[-1]
