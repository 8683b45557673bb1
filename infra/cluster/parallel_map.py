"""An ordered parallel map on Ray Data, for workers that are expensive to build."""

import contextlib
import logging
import pickle
import uuid
import warnings
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from infra.cluster.execution import iterate_batches
from infra.cluster.log_tags import get_log_tag
from infra.cluster.map_workers import ActorFunction, decode_result, run_cpu_task
from infra.cluster.resources import WorkerPoolSpec
from infra.cluster.streaming import WorkerFactory
from prospect.errors import ProspectError

T = TypeVar("T")
R = TypeVar("R")

MAX_TASK_ATTEMPTS = 3
"""A task is retried if its process or node dies, and never if it raises an exception."""

logger = logging.getLogger(__name__)


def map_tasks(
    build_worker: WorkerFactory[T, R], tasks: Sequence[T], pool: WorkerPoolSpec, tasks_per_worker: int = 1
) -> Generator[R, None, None]:
    """Yield the result of each of `tasks`, in their order.

    Each of up to `pool.workers` processes calls `build_worker` once, and passes tasks to what it returns.
    A worker is assigned up to `tasks_per_worker` at once. Closing the generator, or an error in any
    task, ends the tasks in progress before control returns.
    """
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # Failures arrive as exceptions.
    # Ray Data has no other way to limit retries. pyproject.toml excludes the release that removes this one.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
    if not tasks:
        return
    if pool.gpus or tasks_per_worker > 1:
        indexed_results = _map_on_actors(build_worker, tasks, pool, tasks_per_worker)
    else:
        indexed_results = _map_on_reused_processes(build_worker, tasks, pool)
    try:
        with contextlib.closing(indexed_results):
            yield from _restore_order(indexed_results)
    except RayError as error:
        raise ProspectError(
            f"Workers died on the same work {MAX_TASK_ATTEMPTS} times, perhaps for lack of memory. "
            f"Lower the stage's `batch` or `resources.workers`.\n{error}"
        ) from None


def _restore_order(indexed_results: Iterable[tuple[int, R]]) -> Iterator[R]:
    """Yield results by index. Ray's `preserve_order` would also delay an error until its turn."""
    results = {}
    next_index = 0
    for index, result in indexed_results:
        results[index] = result
        while next_index in results:
            yield results.pop(next_index)
            next_index += 1


def _map_on_reused_processes(
    build_worker: WorkerFactory[T, R], tasks: Sequence[T], pool: WorkerPoolSpec
) -> Generator[tuple[int, R], None, None]:
    """Run Ray tasks, whose processes keep their imports for the next stage. Ray retries them on any node."""
    dataset = _build_dataset(tasks, range(len(tasks))).map_batches(
        run_cpu_task,  # type: ignore[arg-type]  # Ray's annotation ignores `fn_args`.
        fn_args=[uuid.uuid4().hex, pickle.dumps(build_worker)],
        compute=ray.data.TaskPoolStrategy(size=min(pool.workers, len(tasks))),
        batch_size=1,
        batch_format="pyarrow",
        num_cpus=pool.cpus,
        max_retries=MAX_TASK_ATTEMPTS - 1,
        # Ray reuses a process only for an equal environment, and torch fixes its thread count at import.
        runtime_env={"env_vars": {"PROSPECT_WORKER_CPUS": str(pool.cpus)}},
    )
    with iterate_batches(dataset) as batches:
        yield from map(decode_result, batches)


def _map_on_actors(
    build_worker: WorkerFactory[T, R], tasks: Sequence[T], pool: WorkerPoolSpec, tasks_per_worker: int
) -> Generator[tuple[int, R], None, None]:
    """Run actors, whose processes end with the map. Nothing else frees all of a GPU's memory.

    Ray retries an actor's task only on that actor, for which a cluster that lost a node may never have
    capacity. So a death ends the dataset, and a new one maps the unfinished tasks.
    """
    unfinished_indices = set(range(len(tasks)))
    failure_count = 0
    while unfinished_indices:
        dataset = _build_dataset(tasks, sorted(unfinished_indices)).map_batches(
            ActorFunction,
            fn_constructor_args=[pickle.dumps(build_worker)],
            compute=ray.data.ActorPoolStrategy(
                size=min(pool.workers, len(unfinished_indices)),
                max_tasks_in_flight_per_actor=tasks_per_worker,
                max_concurrent_calls_per_actor=tasks_per_worker,
                enable_true_multi_threading=True,
            ),
            batch_size=1,
            batch_format="pyarrow",
            num_cpus=pool.cpus,
            num_gpus=pool.gpus,
            max_restarts=0,
            max_task_retries=0,
        )
        try:
            with iterate_batches(dataset) as batches:
                for index, result in map(decode_result, batches):
                    unfinished_indices.remove(index)
                    failure_count = 0
                    yield index, result
        except RayError:
            failure_count += 1
            if failure_count == MAX_TASK_ATTEMPTS:
                raise
            logger.warning("A worker died. Restarting the workers for %d tasks.", len(unfinished_indices))


def _build_dataset(tasks: Sequence[Any], indices: Iterable[int]) -> ray.data.Dataset:
    """Return a dataset with one block for each index, so that a task is the unit of scheduling."""
    blocks = []
    for index in indices:
        content = zlib.compress(pickle.dumps(tasks[index]), level=1)
        blocks.append(pa.table({"index": [index], "task": [content], "log_tag": [get_log_tag() or ""]}))
    dataset = ray.data.from_blocks(blocks)
    context = dataset.context
    context.enable_progress_bars = False
    context.execution_no_progress_timeout_s = -1  # An autoscaling cluster may have no workers yet.
    context.op_resource_reservation_enabled = False  # The pool is the budget, and the blocks are small.
    context.raise_original_map_exception = True
    return dataset
