"""Parallel work whose result is a table. Each shard's rows are kept, so an interrupted stage resumes."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from infra.cluster.resources import WorkerPoolSpec
from infra.cluster.streaming import StreamingWorker
from infra.storage.checksummed import write_checksummed_file
from infra.storage.files import list_files
from infra.storage.lazy import LazySequence, chain_lazily
from infra.storage.tables import read_table, serialize_table
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.core.progress import Progress
from prospect.settings import hash_json

SHARD_ITEMS = 256
"""The maximum number of items in a shard."""
STREAMED_SHARD_COUNT = 4
"""The number of shards that are assigned to one `StreamingWorker` at a time."""
MIN_TAPERED_ITEMS = 12
TAPER_FRACTION = 1 / 5
"""A tapered shard has this fraction of one worker's part of the remaining items."""


class Item(Protocol):
    @property
    def key(self) -> Any:
        """A JSON value that identifies the item from run to run."""


T = TypeVar("T", bound=Item)
ShardWorkerFactory = Callable[[], Callable[[Sequence[T]], pa.Table]]
"""Builds a worker, which turns a shard's items into rows."""
StopCondition = Callable[[pa.Table], pa.Table | None]
"""Receives each shard's rows in order. It ends the work by returning those of them to keep."""


def map_shards(
    build_worker: ShardWorkerFactory[T],
    items: Sequence[T],
    output_directory: Path,
    pool: WorkerPoolSpec,
    progress: Progress,
    unit: str,
    stop_condition: StopCondition | None = None,
    taper: bool = False,
    on_usage: Callable[[Any], None] | None = None,
) -> Sequence[pa.Table]:
    """Return one table for each shard of `items`, in their order. Each is read when it is accessed.

    Shards that an interrupted attempt stored under `output_directory` are not computed again. `unit` names
    the items in the progress bar. With `taper`, shards shrink towards the end so that the workers finish
    together, which suits a `StreamingWorker`. `on_usage` receives a worker's `get_usage()` after each shard.
    """
    from infra.cluster.parallel_map import map_tasks

    start_time = time.monotonic()
    scratch_directory = output_directory / SCRATCH_DIRECTORY
    stored_paths = {
        path.name.partition(".")[0]: path
        for path in list_files(scratch_directory)
        if path.suffix == ".parquet"
    }
    shards = _divide_items(items, pool.workers, taper, stored_paths)
    tasks = [
        (scratch_directory / f"{name}.parquet", shard)
        for name, shard in shards.items()
        if name not in stored_paths
    ]
    build_writer = functools.partial(_build_writer, build_worker, on_usage is not None)
    results = map_tasks(build_writer, tasks, pool, STREAMED_SHARD_COUNT if taper else 1)

    def receive_shard() -> Path:
        result = next(results)
        if on_usage:
            on_usage(result.usage)
        return result.path

    paths = []
    final_tables = []
    item_count = 0
    with contextlib.closing(results), progress.show_bar(len(items), unit) as show_progress:
        for name, shard in shards.items():
            path = stored_paths.get(name) or receive_shard()
            item_count += len(shard)
            show_progress(item_count)
            final_table = stop_condition(read_table(path)) if stop_condition else None
            if final_table is not None:
                final_tables.append(final_table)
                break
            paths.append(path)
        else:
            next(results, None)  # Ray Data ends an exhausted dataset without killing its processes.
    progress.log_metrics({f"{unit}_per_second": item_count / (time.monotonic() - start_time)}, 0)
    return chain_lazily([LazySequence(read_table, paths), final_tables])


def _divide_items(
    items: Sequence[T], worker_count: int, taper: bool, stored_names: Collection[str]
) -> dict[str, Sequence[T]]:
    """Return shards by name. Stored shards keep their bounds, even if `worker_count` has changed."""

    def get_shard_name(start: int, stop: int) -> str:
        return f"{start}-{stop}-{hash_json([item.key for item in items[start:stop]])}"

    stored_stops = {}
    for name in stored_names:
        bounds = re.match(r"(\d+)-(\d+)-", name)
        if bounds and get_shard_name(int(bounds[1]), int(bounds[2])) == name:
            stored_stops[int(bounds[1])] = int(bounds[2])

    shards = {}
    start = 0
    while start < len(items):
        tapered_size = max(MIN_TAPERED_ITEMS, TAPER_FRACTION * (len(items) - start) / worker_count)
        size = min(SHARD_ITEMS, math.ceil(tapered_size if taper else len(items) / worker_count))
        later_starts = [stored_start for stored_start in stored_stops if stored_start > start]
        stop = stored_stops.get(start) or min(start + size, len(items), *later_starts)
        shards[get_shard_name(start, stop)] = items[start:stop]
        start = stop
    return shards


_ShardTask = tuple[Path, Sequence[Any]]


class _ShardResult(NamedTuple):
    path: Path
    usage: Any


class _ShardWriter:
    """Stores the rows that a worker returns."""

    def __init__(self, worker: Any, has_usage: bool) -> None:
        self._worker = worker
        self._has_usage = has_usage

    def __call__(self, task: _ShardTask) -> _ShardResult:
        path, shard = task
        return self._write_shard(path, self._worker(shard))

    def _write_shard(self, path: Path, table: pa.Table) -> _ShardResult:
        stored_path = write_checksummed_file(path, serialize_table(table))
        return _ShardResult(stored_path, self._worker.get_usage() if self._has_usage else None)


class _StreamingShardWriter(_ShardWriter, StreamingWorker[_ShardTask, _ShardResult]):
    def submit_task(self, task: _ShardTask) -> Callable[[], _ShardResult]:
        path, shard = task
        wait_for_table = self._worker.submit_task(shard)
        return lambda: self._write_shard(path, wait_for_table())

    def step(self) -> bool:
        return self._worker.step()

    def needs_task(self) -> bool:
        return self._worker.needs_task()


def _build_writer(build_worker: ShardWorkerFactory[Any], has_usage: bool) -> _ShardWriter:
    worker = build_worker()
    writer_type = _StreamingShardWriter if isinstance(worker, StreamingWorker) else _ShardWriter
    return writer_type(worker, has_usage)
