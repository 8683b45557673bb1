"""Snapshots and exports of a real `Trainer`, on several ranks without Ray."""

import itertools
import re
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import distributed

from benchmarks.ranks import run_on_ranks
from model.card import Card
from model.loading.checkpoint import PARTS, Checkpoint
from model.loading.tensor_files import TensorReader, TensorWriter
from pipelines.core.outputs import SCRATCH_DIRECTORY, hash_files
from pipelines.train import process_group, snapshots
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.spec import NonFiniteLossError
from prospect.errors import CorruptFileError
from tests.model import tiny
from tests.pipelines.train.synthetic_spec import build_spec, build_trainer, train_and_export, write_snapshot
from tests.support import DATA

RELEASE_DIRECTORY = DATA / "training-0.3.1"
"""The snapshot and the export that release 0.3.1 wrote after two bfloat16 updates on two ranks."""
LORA = {"lora": {"rank": 2}, "vision_learning_rate": 0}
RESUME_SETTINGS = [
    {"zero": 1},
    {"zero": 1, "offload_optimizer": True},
    {"zero": 1, "activation_checkpointing": True, **LORA},
    {"zero": 2, "offload_optimizer": True, **LORA},
    {"zero": 3, **LORA},
    {"zero": 3, "offload_optimizer": True},
]


def read_state(snapshot):
    """Join a snapshot's slices into flat tensors, with the safetensors library."""
    slices = defaultdict(list)
    for file in snapshot.checksums:
        for key, tensor in load_file(snapshot.directory / file).items():
            parameter, state, *start = key.split("/")
            slices[parameter, state].append((int(start[0]) if start else 0, tensor.flatten().tolist()))
    return {key: [value for _, values in sorted(parts) for value in values] for key, parts in slices.items()}


def train_with_and_without_resume(spec):
    for index, settings in enumerate(RESUME_SETTINGS):
        directory = spec.output_directory / str(index)
        trainer = build_trainer(spec, **settings)
        resumed = build_trainer(spec, **settings)
        for _ in trainer.iterate_updates():
            if trainer.step == 2:
                resumed.restore_snapshot(write_snapshot(trainer, directory / SCRATCH_DIRECTORY))
                resumed.export_checkpoint(directory / "midway")
        trainer.export_checkpoint(directory / "uninterrupted")
        train_and_export(resumed, directory / "resumed")


@pytest.fixture(scope="module")
def resume_directory(tmp_path_factory):
    spec = build_spec(tmp_path_factory.mktemp("resume"), tiny.build_config(precision="bfloat16"))
    run_on_ranks(2, train_with_and_without_resume, spec)
    return spec.output_directory


@pytest.mark.integration
@pytest.mark.parametrize("index", range(len(RESUME_SETTINGS)), ids=map(str, RESUME_SETTINGS))
def test_restore_on_same_ranks_gives_identical_export(resume_directory, index):
    directory = resume_directory / str(index)
    assert hash_files(directory / "resumed") == hash_files(directory / "uninterrupted")
    assert hash_files(directory / "resumed") != hash_files(directory / "midway")
    assert Checkpoint.open(directory / "resumed").load_policy()


def convert_snapshots(spec, sources):
    """Load each snapshot in each ZeRO stage, and write it again beside an export."""
    converted = []
    for (index, source), stage in itertools.product(enumerate(sources), (1, 2, 3)):
        directory = spec.output_directory / f"{distributed.get_world_size()}-{index}-{stage}"
        trainer = build_trainer(spec, zero=stage)
        trainer.restore_snapshot(source)
        trainer.export_checkpoint(directory)
        converted.append(write_snapshot(trainer, directory / SCRATCH_DIRECTORY))
    return converted


@pytest.mark.integration
def test_restore_of_old_and_new_snapshots_works_on_any_ranks_and_stage(tmp_path):
    spec = build_spec(tmp_path, Card.read(RELEASE_DIRECTORY / "checkpoint").model)
    (release_snapshot,) = snapshots.list_complete_snapshots(RELEASE_DIRECTORY / SCRATCH_DIRECTORY)
    three_rank_snapshots, _, _ = run_on_ranks(3, convert_snapshots, spec, [release_snapshot])
    (one_rank_snapshots,) = run_on_ranks(
        1, convert_snapshots, spec, [release_snapshot, three_rank_snapshots[0]]
    )
    two_rank_snapshots, _ = run_on_ranks(2, convert_snapshots, spec, [three_rank_snapshots[2]])
    expected_state = read_state(release_snapshot)
    expected_files = hash_files(RELEASE_DIRECTORY / "checkpoint")
    for snapshot in three_rank_snapshots + one_rank_snapshots + two_rank_snapshots:
        assert snapshot.step == 2
        assert read_state(snapshot) == expected_state
        actual_files = hash_files(snapshot.directory.parents[1])
        assert actual_files.keys() == expected_files.keys()
        for name in "policy.safetensors", "predictors.safetensors":
            assert actual_files[name] == expected_files[name]


@pytest.mark.parametrize("part", PARTS)
def test_checkpoint_of_release_0_3_1_loads(part):
    checkpoint = Checkpoint.open(RELEASE_DIRECTORY / "checkpoint")
    loaders = {
        "policy": checkpoint.load_policy,
        "predictors": checkpoint.load_predictors,
        "spatial": checkpoint.load_spatial_encoder,
    }
    module = loaders[part]()
    stored = load_file(RELEASE_DIRECTORY / "checkpoint" / f"{part}.safetensors")
    torch.testing.assert_close(module.state_dict(), stored, rtol=0, atol=0, check_dtype=False)


def measure_peak_growth(function, *arguments):
    """Return the result, and the bytes by which the process's resident memory peaked above its start."""

    def read_peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start_bytes = read_peak_bytes()
    return function(*arguments), read_peak_bytes() - start_bytes


def write_large_model(spec, zero_stage):
    trainer = build_trainer(spec, zero=zero_stage)
    snapshot, snapshot_bytes = measure_peak_growth(
        write_snapshot, trainer, spec.output_directory / SCRATCH_DIRECTORY
    )
    _, export_bytes = measure_peak_growth(trainer.export_checkpoint, spec.output_directory / "export")
    return snapshot, snapshot_bytes, export_bytes


@pytest.mark.integration
@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_snapshot_and_export_stream_equal_shards(tmp_path, zero_stage):
    """The embedding and the head are 64 MiB each in float32, and are nearly all of the model."""
    matrix_bytes = 2**26
    config = tiny.build_config().copy_with_overrides(
        {"backbone": {"language": {"vocab_size": matrix_bytes // 4 // 32}}}
    )
    results = run_on_ranks(3, write_large_model, build_spec(tmp_path, config), zero_stage)
    for _, snapshot_bytes, export_bytes in results:
        assert snapshot_bytes < matrix_bytes / 4
        # ZeRO-3 gathers one weight at a time on its device, which is the host here, and gloo copies it.
        assert export_bytes < (4 * matrix_bytes if zero_stage == 3 else matrix_bytes / 4)
    sizes = [path.stat().st_size for path in results[0][0].directory.glob("*.safetensors")]
    assert len(sizes) == 3
    assert 2 * matrix_bytes < min(sizes) <= max(sizes) < 1.1 * min(sizes)


def stall_storage(spec, zero_stage):
    """Delay each of rank 0's storage accesses until rank 1 is in the barrier that has no timeout."""
    store = distributed.distributed_c10d._get_default_store()
    stalled = set()

    def wait_for_other_rank(name):
        if distributed.get_rank() == 0:
            deadline = time.monotonic() + 120
            while store.add(process_group.BARRIER_KEY, 0) % 2 == 0:
                assert time.monotonic() < deadline, f"Rank 1 is in a collective during {name}."
                time.sleep(0.001)
            stalled.add(name)

    def stall_method(owner, name):
        original = getattr(owner, name)

        def call_after_wait(*arguments):
            wait_for_other_rank(name)
            return original(*arguments)

        return mock.patch.object(owner, name, call_after_wait)

    def read_steps(*arguments, original=TrainingDataLoader.iterate_steps):
        for step in original(*arguments):
            wait_for_other_rank("steps")
            yield step

    with stall_method(Checkpoint, "load_policy"):
        trainer = build_trainer(spec, zero=zero_stage)
    snapshot = write_snapshot(trainer, spec.output_directory / f"{SCRATCH_DIRECTORY}-{zero_stage}")
    with stall_method(snapshots.Snapshot, "verify_file"), stall_method(TensorReader, "read_into"):
        trainer.restore_snapshot(snapshot)
    with (
        stall_method(TensorWriter, "write"),
        mock.patch.object(TrainingDataLoader, "iterate_steps", read_steps),
    ):
        for _ in trainer.iterate_updates():
            if trainer.step == 1:
                trainer.save_snapshot(spec.output_directory / f"{distributed.get_rank()}.safetensors")
            elif trainer.step == 2:
                trainer.export_checkpoint(spec.output_directory / "export")
    groups = distributed.distributed_c10d._world.pg_map
    return stalled, [group._get_backend(torch.device("cpu")).options._timeout for group in groups]


@pytest.mark.integration
@pytest.mark.parametrize("zero_stage", [1, 3])
def test_slow_storage_keeps_other_ranks_out_of_collectives(tmp_path, zero_stage):
    start = RELEASE_DIRECTORY / "checkpoint"
    spec = build_spec(tmp_path, Card.read(start).model, steps=3, start=start)
    (stalled, timeouts), _ = run_on_ranks(2, stall_storage, spec, zero_stage)
    assert stalled == {"load_policy", "verify_file", "read_into", "steps", "write"}
    assert timeouts == [process_group.COLLECTIVE_TIMEOUT]


def store_invalid_state(spec):
    trainer = build_trainer(spec, zero=1)
    snapshot = write_snapshot(trainer, spec.output_directory / SCRATCH_DIRECTORY)
    with (snapshot.directory / "rank-0.safetensors").open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(CorruptFileError, match=r"rank-0\.safetensors"):
        trainer.restore_snapshot(snapshot)
    for value in torch.nan, torch.inf, -torch.inf:
        with torch.no_grad():
            trainer.model.engine._partitions[0][5] = value
        trainer.model.engine.engine.optimizer.update_lp_params()
        with pytest.raises(NonFiniteLossError, match="not finite"):
            write_snapshot(trainer, spec.output_directory / "output")
        with pytest.raises(NonFiniteLossError, match="not finite"):
            trainer.export_checkpoint(spec.output_directory / "output")


@pytest.mark.integration
def test_corrupt_snapshot_is_not_loaded_and_non_finite_weight_is_not_stored(tmp_path):
    run_on_ranks(1, store_invalid_state, build_spec(tmp_path, tiny.build_config(precision="bfloat16")))
    assert not [path for path in (tmp_path / "output").rglob("*") if path.is_file()]
