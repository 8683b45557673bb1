"""Runs a stage's workers in the test's own process, one task after another, so that no Ray is started."""

import contextlib
import pickle
from unittest import mock

from infra.cluster.streaming import StreamingWorker, TaskExecutor
from pipelines.orchestration.environment import RunEnvironment


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


def map_tasks_in_process(build_worker, tasks, pool, tasks_per_worker=1):
    """`map_tasks` with one worker. Its inputs and results are pickled, as they are between processes."""
    if not tasks:
        return
    worker = copy_by_pickle(build_worker)()
    run_task = TaskExecutor(lambda: worker).run_task if isinstance(worker, StreamingWorker) else worker
    for task in tasks:
        yield copy_by_pickle(run_task(copy_by_pickle(task)))


@contextlib.contextmanager
def use_in_process_workers():
    """Within the block, every kind of stage but `train` runs without Ray, as if on one node with 2 CPUs."""
    with (
        mock.patch("infra.cluster.parallel_map.map_tasks", map_tasks_in_process),
        mock.patch.object(RunEnvironment, "nodes", [{"CPU": 2.0}]),
    ):
        yield
