"""A snapshot's tensors. Each rank stores its own ZeRO partition, and any partitioning can load them.

A key is `PARAMETER/STATE/START`, and its tensor is the flattened state from element START on. Releases up to
0.3.1 stored unpartitioned tensors as `PARAMETER/STATE`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, distributed

from infra.storage.files import download_cached, remove_directory
from infra.storage.paths import get_s3_path
from model.loading.tensor_files import TensorReader, open_tensor_writer
from pipelines.train.process_group import wait_for_ranks
from pipelines.train.snapshots import Snapshot
from prospect.errors import ProspectError

READ_BUFFER_BYTES = 2**13
"""The buffer is small because a rank reads scattered ranges of other ranks' files, possibly from S3."""


class StateSlice(NamedTuple):
    """The contiguous part of one parameter's state that this rank holds."""

    name: str
    """`PARAMETER/STATE`, where STATE is `weight` or one of Adam's moments."""
    start: int
    """The index of its first element in the flattened parameter."""
    values: Tensor
    """A 1-D view of the optimizer's own memory."""


def save_state(path: Path, slices: Iterable[StateSlice]) -> None:
    """Write `slices` to the safetensors file `path`, without copying them in memory."""
    tensors = {f"{name}/{start}": values for name, start, values in slices}
    with open_tensor_writer(path, tensors) as writer:
        for key, values in tensors.items():
            writer.write(key, values)


def load_state(snapshot: Snapshot, slices: Iterable[StateSlice]) -> None:
    """Fill `slices` in place from `snapshot`. All ranks must call this.

    One rank downloads and verifies each file. The others read only the byte ranges that they need from it.
    """
    paths = {name: snapshot.directory / name for name in sorted(snapshot.checksums)}
    with ExitStack() as stack:
        for name in list(paths)[distributed.get_rank() :: distributed.get_world_size()]:
            paths[name] = download_cached(paths[name])
            if get_s3_path(snapshot.directory):
                stack.callback(remove_directory, paths[name].parent)
            snapshot.verify_file(name, paths[name])
        wait_for_ranks()  # No rank reads a file that has not been verified.
        files = [stack.enter_context(path.open("rb", READ_BUFFER_BYTES)) for path in paths.values()]
        _read_slices([TensorReader(file) for file in files], slices, snapshot.directory)
    wait_for_ranks()


def _read_slices(readers: Sequence[TensorReader], slices: Iterable[StateSlice], directory: Path) -> None:
    stored_slices = defaultdict(list)
    for reader in readers:
        for key, element_count in reader.element_counts.items():
            parameter, state, *offset = key.split("/")
            stored_start = int(offset[0]) if offset else 0
            stored_slices[f"{parameter}/{state}"].append(
                (reader, key, stored_start, stored_start + element_count)
            )
    for name, start, values in slices:
        missing_count = len(values)
        for reader, key, stored_start, stored_stop in stored_slices[name]:
            overlap_start = max(start, stored_start)
            overlap_stop = min(start + len(values), stored_stop)
            if overlap_start < overlap_stop:
                reader.read_into(
                    values[overlap_start - start : overlap_stop - start], key, overlap_start - stored_start
                )
                missing_count -= overlap_stop - overlap_start
        if missing_count:
            raise ProspectError(
                f"{directory} lacks {missing_count:,} elements of {name}. Delete it and run again."
            )
