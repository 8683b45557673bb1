"""The storage of trajectories and questions: one table, and a store of the frames that its rows refer to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from infra.storage.sequences import SequenceStore
from infra.storage.tables import read_table_batches, write_table_batches
from pipelines.data.frames import compute_sequence_key, decode_frames
from prospect.errors import InputError

TRAJECTORIES_FILE = "trajectories.parquet"
QUESTIONS_FILE = "questions.parquet"
FRAMES_DIRECTORY = "frames"
CLIP_KEY_PREFIX = "clip-"
"""Starts the key of a question's frames, which are cached without SigLIP targets."""


def store_rows(
    directory: Path,
    schema: pa.Schema,
    rows_with_images: Iterable[tuple[dict[str, Any], list[bytes]]],
    prefix: str = "",
) -> pa.Table:
    """Stream each row's encoded images into the frame store of `directory`.

    Returns the rows as a table of `schema`, whose `frames` column has each row's key, starting with `prefix`.
    """
    rows = []

    def iterate_sequences() -> Iterator[tuple[str, dict[str, list[bytes]]]]:
        for row, images in rows_with_images:
            key = prefix + compute_sequence_key(images)
            rows.append(row | {"frames": key})
            if images:
                yield key, {"image": images}

    SequenceStore(directory / FRAMES_DIRECTORY).add_sequences(["image"], iterate_sequences())
    return pa.Table.from_pylist(rows, schema)


def finalize_table(path: Path, shards: Sequence[pa.Table]) -> None:
    """Write `shards` to `path` as one table, and delete the frame shards that no row refers to."""
    write_table_batches(path, shards)
    keys = (key for batch in read_table_batches(path, ["frames"]) for key in batch["frames"].to_pylist())
    SequenceStore(path.parent / FRAMES_DIRECTORY).delete_unreferenced_shards(keys)


class FrameDataset:
    """The usable rows of one or more outputs, and their frames."""

    def __init__(self, table: pa.Table, stores: Sequence[SequenceStore]) -> None:
        self.table = table
        self._stores = stores

    @classmethod
    def open(cls, directories: Sequence[Path], columns: Sequence[str] = ()) -> Self:
        """Read the usable rows of the outputs in `directories`, with `usable`, `frames` and `columns`.

        A column is null in the rows of an output that lacks it, and is omitted if all outputs lack it.
        """
        all_columns = ["usable", "frames", *columns]
        batches = (
            batch
            for directory in directories
            for batch in read_table_batches(_find_table_file(directory), all_columns)
        )
        tables = [pa.table(batch.filter(batch["usable"])) for batch in batches]
        table = pa.concat_tables(tables, promote_options="default")
        return cls(table, [SequenceStore(directory / FRAMES_DIRECTORY) for directory in directories])

    def get_row(self, index: int) -> dict[str, Any]:
        """Return the row at `index`, by column name."""
        return self.table.slice(index, 1).to_pylist()[0]

    def iterate_lengths(self) -> Iterator[tuple[str, int]]:
        """Yield each row's frame key and frame count."""
        keys = (key for batch in self.table["frames"].chunks for key in batch.to_pylist())
        return ((key, self._find_store(key).index[key].rows) for key in keys)

    def read_images(self, key: str, turns: Sequence[int] | None = None) -> list[pa.Buffer]:
        """Return the encoded images of the sequence `key`, at `turns` or else all of them."""
        return self._find_store(key).read(key, "image", turns)

    def read_frames(self, key: str, turns: Sequence[int] | None = None) -> np.ndarray:
        """Return `read_images(key, turns)` decoded, as uint8 RGB [frames, height, width, 3]."""
        return decode_frames(self.read_images(key, turns))

    def verify_frames(self) -> None:
        """Read every frame. Raises `CorruptFileError` or `InputError` if a file is corrupt or missing."""
        for key in dict(self.iterate_lengths()):
            self.read_images(key)

    def _find_store(self, key: str) -> SequenceStore:
        for store in self._stores:
            if key in store.index:
                return store
        directory_list = ", ".join(str(store.directory) for store in self._stores)
        raise InputError(
            f"A file is gone from {directory_list}. Restore it, or pass --remake with its stage."
        )


def _find_table_file(directory: Path) -> Path:
    for name in TRAJECTORIES_FILE, QUESTIONS_FILE:
        if (directory / name).is_file():
            return directory / name
    raise InputError(f"{directory} has no table file. Restore it, or pass --remake with its stage.")


@dataclass(frozen=True)
class DatasetSize:
    """The actual or estimated size of a dataset of trajectories or questions."""

    lengths: list[int] = field(default_factory=list)
    """The turn count of each trajectory, or the frame count of each conversation."""
    frames: int = 0
    """The number of distinct frames."""
    max_text_length: int = 0
    """The length of the longest instruction or conversation, in characters."""

    @staticmethod
    def from_directories(directories: Sequence[Path]) -> "DatasetSize":
        """Measure the outputs in `directories`. `max_text_length` is not measured."""
        rows = list(FrameDataset.open(directories).iterate_lengths())
        # A trajectory has one more frame than turns: the observation after its last turn.
        lengths = [count if key.startswith(CLIP_KEY_PREFIX) else count - 1 for key, count in rows]
        return DatasetSize(lengths, sum(dict(rows).values()))

    def __add__(self, other: "DatasetSize") -> "DatasetSize":
        max_text_length = max(self.max_text_length, other.max_text_length)
        return DatasetSize(self.lengths + other.lengths, self.frames + other.frames, max_text_length)
