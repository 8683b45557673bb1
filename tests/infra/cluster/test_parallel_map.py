"""`map_tasks` on a private Ray. Each task is an expression, because the workers cannot import this file."""

import contextlib
import functools
import os
from pathlib import Path

import psutil
import pytest
import ray

from infra.cluster.connection import connect_cluster
from infra.cluster.parallel_map import map_tasks
from infra.cluster.resources import WorkerPoolSpec
from infra.environment import override_environment
from prospect.errors import InputError, ProspectError
from tests.cluster.services import wait_until

pytestmark = pytest.mark.integration

TWO_WORKERS = WorkerPoolSpec(2, 1, 0)
GPU_WORKER = WorkerPoolSpec(1, 1, 1)
GET_PID = "__import__('os').getpid()"
EXIT = "__import__('os')._exit(1)"
PAIRING_WORKER = '''
from concurrent.futures import Future
from infra.cluster.streaming import StreamingWorker

class PairingWorker(StreamingWorker):
    """Evaluates tasks only when it holds two. A result has the number of tasks that were held."""

    def __init__(self):
        self.pending = []

    def submit_task(self, task):
        future = Future()
        self.pending.append((task, future))
        return future.result

    def step(self):
        if len(self.pending) == 2:
            for task, future in reversed(self.pending):
                future.set_result((eval(task), len(self.pending)))
            self.pending.clear()
        return False

    def needs_task(self):
        return len(self.pending) < 2
'''


@pytest.fixture(scope="module", autouse=True)
def _ray():
    ray.shutdown()
    with override_environment(RAY_OVERRIDE_RESOURCES='{"CPU": 2, "GPU": 1}'):  # Ray only counts them.
        connect_cluster()
    yield
    ray.shutdown()


def map_expressions(*expressions, pool=TWO_WORKERS):
    return map_tasks(functools.partial(functools.partial, eval), expressions, pool)


def map_in_pairs(*expressions):
    source = f"exec({PAIRING_WORKER!r}, scope := {{}}) or scope['PairingWorker']()"
    return list(
        map_tasks(
            functools.partial(eval, source, {}), expressions, WorkerPoolSpec(1, 1, 0), tasks_per_worker=2
        )
    )


def wait_for_exit(pid):
    """Returns whether the process ended within 30 seconds."""
    return not psutil.wait_procs([psutil.Process(pid)] if psutil.pid_exists(pid) else [], 30)[1]


def build_exit_once(marker_path, result):
    marker = f"__import__('pathlib').Path({str(marker_path)!r})"
    return f"{result} if {marker}.exists() else {marker}.touch() or {EXIT}"


def build_long_task(pid_path):
    pid_path.touch()
    return f"open({str(pid_path)!r}, 'w').write(str({GET_PID})) and __import__('time').sleep(600)"


def build_wait_for_file(path):
    return f"any(__import__('os.path').path.getsize({str(path)!r}) for _ in iter(int, 1))"


def test_next_map_reuses_process_with_new_worker():
    (pid,) = map_expressions(GET_PID)
    assert list(map_tasks(functools.partial(functools.partial, str.upper), ["a"], TWO_WORKERS)) == ["A"]
    assert list(map_expressions(GET_PID)) == [pid] != [os.getpid()]


def test_worker_with_other_cpu_count_gets_other_process():
    (small_pid,) = map_expressions(GET_PID)
    expression = f"{GET_PID}, __import__('os').environ['OMP_NUM_THREADS']"
    ((large_pid, thread_count),) = map_expressions(expression, pool=WorkerPoolSpec(1, 2, 0))
    assert large_pid != small_pid
    assert thread_count == os.environ.get("OMP_NUM_THREADS", "2")


def test_gpu_worker_ends_with_its_map():
    (pid,) = map_expressions(GET_PID, pool=GPU_WORKER)
    assert wait_for_exit(pid)
    assert list(map_expressions(GET_PID, pool=GPU_WORKER)) != [pid]


def test_worker_is_built_once_and_freed_when_idle():
    """The worker holds a temporary file, which is deleted when the worker is freed."""
    source = "lambda _, file=__import__('tempfile').NamedTemporaryFile(): file.name"
    first_path, second_path = map_tasks(functools.partial(eval, source, {}), [1, 2], WorkerPoolSpec(1, 1, 0))
    assert first_path == second_path
    wait_until(lambda: not Path(first_path).exists())


@pytest.mark.parametrize("pool", [TWO_WORKERS, GPU_WORKER])
def test_task_of_dead_worker_is_retried(tmp_path, pool):
    expressions = build_exit_once(tmp_path / "died", 0), "1", "2", "3"
    assert list(map_expressions(*expressions, pool=pool)) == [0, 1, 2, 3]


@pytest.mark.parametrize("pool", [TWO_WORKERS, GPU_WORKER])
def test_task_that_always_kills_its_worker_raises(pool):
    with pytest.raises(ProspectError, match="Workers died on the same work 3 times"):
        list(map_expressions(EXIT, pool=pool))


def test_error_keeps_its_type_and_stops_other_workers(tmp_path):
    pid_path = tmp_path / "pid"
    failing = f"{build_wait_for_file(pid_path)} and __import__('infra.storage.paths').storage.paths.resolve_path('ftp://x')"
    results = map_expressions("1", build_long_task(pid_path), failing)
    assert next(results) == 1
    with pytest.raises(InputError, match="ftp://x is neither") as error_info:
        next(results)
    assert wait_for_exit(int(pid_path.read_text()))
    # A sweep keeps a failed run's error, and with it the frames that refer to its dataset.
    assert list(map_expressions("7", pool=WorkerPoolSpec(1, 2, 0))) == [7]
    assert error_info.traceback


@pytest.mark.parametrize("pool", [TWO_WORKERS, WorkerPoolSpec(2, 1, 0.5)])
def test_closing_ends_tasks_in_progress_and_starts_no_other(tmp_path, pool):
    pid_path = tmp_path / "pid"
    long_tasks = [build_long_task(pid_path), build_long_task(tmp_path / "other")]
    last_task = f"open({str(tmp_path / 'last')!r}, 'w').close()"
    with contextlib.closing(
        map_expressions(build_wait_for_file(pid_path), *long_tasks, last_task, pool=pool)
    ) as results:
        assert next(results)
    assert wait_for_exit(int(pid_path.read_text()))
    assert not (tmp_path / "last").exists()


def test_gpu_map_finishes_with_fewer_workers_than_its_pool():
    """The cluster has one GPU, as if it had lost the node with the other."""
    assert list(map_expressions("0", "1", "2", pool=WorkerPoolSpec(2, 1, 1))) == [0, 1, 2]


def test_streaming_worker_holds_several_tasks_and_results_stay_in_order():
    assert map_in_pairs("0", "1", "2", "3") == [(0, 2), (1, 2), (2, 2), (3, 2)]


def test_streaming_worker_death_retries_all_of_its_tasks(tmp_path):
    assert map_in_pairs("0", build_exit_once(tmp_path / "died", 1)) == [(0, 2), (1, 2)]
    assert (tmp_path / "died").exists()


def test_download_of_finished_map_is_evicted_while_its_process_lives(tmp_path):
    """An `evals` stage reuses one process for every export."""

    def download_entry(name):
        program = (
            "import os, pathlib; from infra.storage.download_cache import ensure_entry;"
            "os.environ['PROSPECT_DOWNLOAD_CACHE_GB'] = '0';"
            f"ensure_entry(pathlib.Path({str(tmp_path / name)!r}), 1, lambda path: (path / 'file').touch())"
        )
        (pid,) = map_expressions(f"exec({program!r}) or {GET_PID}", pool=WorkerPoolSpec(1, 0.75, 0))
        return pid

    assert download_entry("a" * 24) == download_entry("b" * 24)
    assert [path.parent.name for path in tmp_path.glob("*/file")] == ["b" * 24]
