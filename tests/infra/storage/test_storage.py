import itertools
import os

import pyarrow as pa
import pytest

from infra.cluster.resources import Resources, WorkerPoolSpec
from infra.storage.files import write_atomically
from infra.storage.locking import lock_output_directory
from infra.storage.prefetching import prefetch_map
from infra.storage.sequences import SequenceStore
from infra.storage.tables import ROW_GROUP_SIZE, read_table, read_table_batches, write_table_batches
from prospect.errors import CorruptFileError, InputError


@pytest.mark.parametrize("size", [10, 100_000, 400_000])
def test_sequence_store_any_row_order_returns_written_rows(tmp_path, size):
    rows = {key: [os.urandom(size) for _ in range(count)] for key, count in [("a", 7), ("b", 1), ("c", 5)]}
    SequenceStore(tmp_path).add_sequences(["x"], [(key, {"x": rows[key]}) for key in "aab"])
    SequenceStore(tmp_path).add_sequences(["x"], [("c", {"x": rows["c"]})])
    store = SequenceStore(tmp_path)
    assert {key: store.read(key, "x") for key in store.index} == rows
    assert store.read("a", "x", [6, 0, 3]) == [rows["a"][i] for i in (6, 0, 3)]
    # It must not raise `CorruptFileError`, or return a row of the next sequence.
    with pytest.raises(IndexError):
        store.read("a", "x", [7])


def test_sequence_store_lookup_matches_exact_key_and_prefers_writable_directory(tmp_path):
    writable = SequenceStore(tmp_path / "writable")
    shared = SequenceStore(tmp_path / "shared")
    assert ("b" in writable.index, len(writable.index)) == (False, 0)
    shared.add_sequences(["x"], [(key, {"x": [b"shared"]}) for key in ("bb", "d")])
    writable.add_sequences(["x"], [])
    writable.add_sequences(["x"], [("d", {"x": [b"writable"]})])
    combined = SequenceStore(writable.directory, shared.directory)
    assert {key: combined.read(key, "x") for key in combined.index} == {"bb": [b"shared"], "d": [b"writable"]}
    assert not any(key in combined.index for key in ("", "a", "b", "bbb", "c", "e"))


@pytest.mark.parametrize("rows", [1, ROW_GROUP_SIZE, 2 * ROW_GROUP_SIZE + 1])
def test_write_table_batches_any_batch_size_writes_same_bytes(tmp_path, rows):
    table = pa.table(
        {"text": list(map(str, range(rows))), "lists": [[number] * (number % 3) for number in range(rows)]}
    )
    for size in 100, 999, rows:
        write_table_batches(
            tmp_path / str(size), [table[start : start + size] for start in range(0, rows, size)]
        )
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1
    assert read_table(tmp_path / "100") == table
    assert pa.Table.from_batches(read_table_batches(tmp_path / "100", ["lists"])) == table.select(["lists"])


@pytest.mark.integration
def test_sequence_store_flipped_bit_changes_no_row_or_raises_naming_file(tmp_path):
    rows = {key: [key.encode() * 9 + bytes([number]) for number in range(3)] for key in "ab"}
    SequenceStore(tmp_path).add_sequences(["x"], [(key, {"x": rows[key]}) for key in rows])
    (shard_file,) = tmp_path.glob("*.parquet")
    original_bytes = shard_file.read_bytes()
    errors_by_offset = {}
    for offset, bit in itertools.product(range(len(original_bytes)), (1, 64)):
        shard_file.write_bytes(
            original_bytes[:offset] + bytes([original_bytes[offset] ^ bit]) + original_bytes[offset + 1 :]
        )
        try:
            assert {key: SequenceStore(tmp_path).read(key, "x") for key in rows} == rows
        except CorruptFileError as error:
            errors_by_offset[offset] = str(error)
    assert f"{shard_file.name} is corrupt" in errors_by_offset[original_bytes.index(rows["b"][1])]


def test_sequence_store_index_is_verified_only_if_name_has_checksum(tmp_path):
    SequenceStore(tmp_path).add_sequences(["x"], [("a", {"x": [b"1", b"2"]})])
    (index,) = tmp_path.glob("*.json")
    content = index.read_bytes()
    index.write_bytes(content.replace(b"2]", b"3]"))
    with pytest.raises(CorruptFileError, match=index.name):
        SequenceStore(tmp_path).read("a", "x")
    index.unlink()
    next(tmp_path.glob("*.parquet")).with_suffix(".json").write_bytes(content)  # As release 0.1 named it.
    assert SequenceStore(tmp_path).read("a", "x") == [b"1", b"2"]


def test_write_atomically_interrupted_leaves_only_previous_file(tmp_path):
    def write_half():
        with write_atomically(tmp_path / "file") as temporary_path:
            temporary_path.write_text("ha")
            raise KeyboardInterrupt

    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_prefetch_map_preserves_order_and_limits_depth():
    assert list(prefetch_map(str, range(50), thread_count=4, depth=6)) == list(map(str, range(50)))
    counter = itertools.count()
    assert (next(prefetch_map(str, counter, thread_count=4, depth=6)), next(counter)) == ("0", 7)


def test_lock_output_directory_already_locked_raises(tmp_path):
    with (
        lock_output_directory(tmp_path),
        pytest.raises(InputError, match="Another run"),
        lock_output_directory(tmp_path),
    ):
        pass


def test_build_pool_fills_cluster_and_rejects_excess():
    assert Resources().build_pool([{"CPU": 4}, {"CPU": 64, "GPU": 8}]) == WorkerPoolSpec(8, 1, 1)
    assert Resources(cpus=0.5).build_pool([{"CPU": 2}]) == WorkerPoolSpec(4, 0.5, 0)
    for oversized in Resources(workers=5), Resources(gpus=1), Resources(cpus=3):
        with pytest.raises(InputError, match=r"do not fit the cluster's nodes: 2 x \(2 CPUs, 0 GPUs\)"):
            oversized.build_pool([{"CPU": 2}, {"CPU": 2}])
