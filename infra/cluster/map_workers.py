"""The workers' side of `parallel_map`: the functions that Ray Data calls on each one-task block."""

import functools
import gc
import pickle
import threading
import traceback
import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from infra.cluster.log_tags import tag_worker_output
from infra.cluster.streaming import TaskExecutor
from infra.storage.download_cache import release_pins
from prospect.errors import ProspectError

IDLE_TIMEOUT_SECONDS = 3.0
"""How long a reused process keeps its worker, with its model and simulators, without a task."""


class ActorFunction:
    """Runs the tasks of one actor, which Ray may call from several threads."""

    def __init__(self, pickled_factory: bytes) -> None:
        self._executor: TaskExecutor[Any, Any] = TaskExecutor(
            functools.partial(_build_worker, pickled_factory)
        )

    def __call__(self, block: pa.Table) -> pa.Table:
        return _run_task(self._executor.run_task, block)


class _WorkerCache:
    """The worker of the latest map that ran in this process. Ray runs one task at a time in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._workers: dict[str, Callable[[Any], Any]] = {}
        self._expiry = threading.Timer(IDLE_TIMEOUT_SECONDS, self._expire_worker)

    def run_task(self, map_id: str, pickled_factory: bytes, task: Any) -> Any:
        self._expiry.cancel()
        try:
            with self._lock:
                if map_id not in self._workers:
                    self._free_worker()
                    self._workers[map_id] = _build_worker(pickled_factory)
                return self._workers[map_id](task)
        finally:
            self._expiry = threading.Timer(IDLE_TIMEOUT_SECONDS, self._expire_worker)
            self._expiry.daemon = True
            self._expiry.start()

    def _expire_worker(self) -> None:
        with self._lock:
            self._free_worker()

    def _free_worker(self) -> None:
        if self._workers:
            self._workers.clear()
            gc.collect()  # A simulator's process ends when the object is collected.
            release_pins()


_worker_cache = _WorkerCache()


def run_cpu_task(block: pa.Table, map_id: str, pickled_factory: bytes) -> pa.Table:
    """Run a task in one of Ray's reusable processes, which keep their imports from stage to stage."""
    return _run_task(functools.partial(_worker_cache.run_task, map_id, pickled_factory), block)


def decode_result(block: pa.Table) -> tuple[int, Any]:
    """Return a task's index and result from a worker's output block, or raise the task's error."""
    (row,) = block.to_pylist()
    result = pickle.loads(row["result"])
    if isinstance(result, ProspectError):
        raise result
    return row["index"], result


def _build_worker(pickled_factory: bytes) -> Any:
    return pickle.loads(pickled_factory)()


def _run_task(function: Callable[[Any], Any], block: pa.Table) -> pa.Table:
    """An error is returned as a value, because Ray would wrap it and so lose its type and exit code."""
    tag_worker_output(block["log_tag"][0].as_py())
    try:
        result = function(pickle.loads(zlib.decompress(block["task"][0].as_py())))
    except ProspectError as error:
        result = error
    except (Exception, SystemExit):  # Ray would retry `sys.exit` as the death of a worker.
        result = ProspectError(f"A worker failed.\n{traceback.format_exc()}")
    gc.collect(1)  # Frees this task's reference cycles. The oldest generation is torch's, and slow to scan.
    return pa.table({"index": block["index"], "result": [pickle.dumps(result)]})
