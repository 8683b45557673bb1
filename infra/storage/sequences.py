"""A Parquet store of keyed sequences, such as the frames or the latents of trajectories."""

import functools
import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infra.storage.checksummed import read_checksummed_file, write_checksummed_file
from infra.storage.files import list_files, write_atomically
from infra.storage.paths import get_s3_path
from infra.storage.prefetching import map_io
from infra.storage.tables import open_parquet, translate_parquet_errors
from prospect.errors import CorruptFileError

ROW_GROUP_BYTES = 2**18
"""The target size of a row group, which is the unit of reading. A larger row gets its own group."""
MAX_CACHED_FOOTERS = 48
"""The number of parsed shard footers that a store caches. Each takes about 1 MB, and 2 ms to parse."""


class SequenceLocation(NamedTuple):
    """The shard file and the row groups that contain a sequence."""

    part: Path
    first_group: int
    rows_per_group: int
    rows: int


class ShardIndex(NamedTuple):
    """The keys of the sequences in the shard `file`, as read from `index_file`."""

    file: Path
    index_file: Path
    keys: np.ndarray
    locations: np.ndarray
    """[keys, 3]: the first row group, the rows per group and the row count of each sequence."""


class SequenceIndex(Mapping[str, SequenceLocation]):
    """Maps keys to locations, in sorted arrays that take a seventh of a dictionary's memory.

    If several shards have the same key, the last one takes precedence.
    """

    def __init__(self, shards: Sequence[ShardIndex]) -> None:
        shards = shards[::-1]  # `np.unique` selects the first occurrence of each key.
        keys = np.concatenate([np.empty(0, "S1"), *(shard.keys for shard in shards)])
        self._files = [shard.file for shard in shards]
        self._keys, first_indices = np.unique(keys, return_index=True)
        key_counts = [len(shard.keys) for shard in shards]
        self._shard_indices = np.repeat(np.arange(len(shards), dtype=np.int32), key_counts)[first_indices]
        locations = np.concatenate([np.empty((0, 3), np.int32), *(shard.locations for shard in shards)])
        self._locations = locations[first_indices]

    def __getitem__(self, key: str) -> SequenceLocation:
        encoded_key = key.encode()
        # A longer search key would make numpy copy every key to its width.
        index = self._keys.searchsorted(encoded_key[: self._keys.itemsize])
        if index == len(self) or self._keys[index] != encoded_key:
            raise KeyError(key)
        return SequenceLocation(self._files[self._shard_indices[index]], *self._locations[index].tolist())

    def __iter__(self) -> Iterator[str]:
        return (key.decode() for key in self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class SequenceStore:
    """Sequences of binary rows, with thread-safe random access by key.

    Each shard in `directory` is a Parquet file and a JSON index, which is written last. Shards are immutable,
    so any number of processes can add them concurrently.
    """

    def __init__(self, directory: Path, *shared_directories: Path) -> None:
        """The store also reads `shared_directories`, but never writes to them."""
        self.directory = directory
        self._shared_directories = shared_directories
        self._read_footer = functools.lru_cache(MAX_CACHED_FOOTERS)(_read_footer)

    @functools.cached_property
    def index(self) -> SequenceIndex:
        """The store's contents at the time of the first access to this property."""
        directories = (*self._shared_directories, self.directory)
        return SequenceIndex([shard for directory in directories for shard in _read_shard_indices(directory)])

    def add_sequences(
        self,
        columns: Sequence[str],
        sequences: Iterable[tuple[str, Mapping[str, Sequence[bytes]]]],
    ) -> None:
        """Stream `sequences`, pairs of a key and rows by column, into a new shard. A key is stored once."""
        schema = pa.schema([("key", pa.string()), *((name, pa.large_binary()) for name in columns)])
        locations: dict[str, tuple[int, int, int]] = {}
        shard_name = uuid.uuid4().hex
        group_count = 0
        with (
            write_atomically(self.directory / f"{shard_name}.parquet") as temporary_path,
            pq.ParquetWriter(
                temporary_path,
                schema,
                compression="none",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            ) as writer,
        ):
            for key, values in sequences:
                if key not in locations:
                    row_count = len(values[columns[0]])
                    table = pa.table({"key": [key] * row_count, **values}, schema)
                    rows_per_group = max(ROW_GROUP_BYTES * row_count // table.nbytes, 1)
                    writer.write_table(table, row_group_size=rows_per_group)
                    locations[key] = group_count, rows_per_group, row_count
                    group_count += -(-row_count // rows_per_group)
        write_checksummed_file(self.directory / f"{shard_name}.json", json.dumps(locations).encode())

    def read(self, key: str, column: str, rows: Sequence[int] | None = None) -> list[pa.Buffer]:
        """Return the values of `column` in the sequence `key`, at the indices `rows` or else in all rows."""
        location = self.index[key]
        # An index out of range raises `IndexError` here, so that it is not reported as corruption.
        all_rows = range(location.rows)
        positions = [
            divmod(all_rows[row], location.rows_per_group) for row in (all_rows if rows is None else rows)
        ]
        with translate_parquet_errors(location.part):
            open_source, footer = self._read_footer(location.part)
            with open_parquet(open_source(), footer) as file:
                groups = {
                    group: file.read_row_group(location.first_group + group, [column], use_threads=False)[0]
                    for group in {group for group, _ in positions}
                }
            return [groups[group][offset].as_buffer() for group, offset in positions]

    def delete_unreferenced_shards(self, keys: Iterable[str]) -> None:
        """Delete the shards that are not needed for `keys`, such as those of a killed worker.

        No other process may be writing to the store.
        """
        missing_keys = {key.encode() for key in keys}
        referenced_paths = set()
        for shard in sorted(_read_shard_indices(self.directory), key=lambda shard: -len(shard.keys)):
            provided_keys = missing_keys.intersection(shard.keys.tolist())
            if provided_keys:
                referenced_paths |= {shard.file, shard.index_file}
                missing_keys -= provided_keys
        for path in set(list_files(self.directory)) - referenced_paths:
            path.unlink()


def _read_shard_indices(directory: Path) -> list[ShardIndex]:
    """Return the indices of the complete shards in `directory`."""

    def read_index(index_file: Path) -> ShardIndex:
        try:
            locations = json.loads(read_checksummed_file(index_file))
        except ValueError as error:
            raise CorruptFileError(index_file, error) from None
        keys = np.array([key.encode() for key in locations], "S")
        location_array = np.array([*locations.values()], np.int32).reshape(-1, 3)
        return ShardIndex(paths_by_name[get_shard_file_name(index_file)], index_file, keys, location_array)

    def get_shard_file_name(index_file: Path) -> str:
        return f"{index_file.name.partition('.')[0]}.parquet"

    paths_by_name = {path.name: path for path in list_files(directory)}
    index_files = [
        path
        for path in paths_by_name.values()
        if path.suffix == ".json" and get_shard_file_name(path) in paths_by_name
    ]
    return list(map_io(read_index, index_files, directory))


def _read_footer(shard_file: Path) -> tuple[Callable[[], object], pq.FileMetaData]:
    """Return a function that opens `shard_file`, and the file's parsed footer."""
    s3_path = get_s3_path(shard_file)
    size = shard_file.stat().st_size

    def open_source() -> object:
        return s3_path.open_ranged(size) if s3_path else str(shard_file)

    return open_source, pq.read_metadata(open_source())
