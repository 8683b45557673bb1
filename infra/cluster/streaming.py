"""Workers that start their next task before the previous ones finish. This does not import Ray."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from threading import Lock, Thread
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class WorkerStoppedError(Exception):
    """Raised in place of a task's result, once the worker's `step` has raised."""


class StreamingWorker(ABC, Generic[T, R]):
    """Advances all of its tasks together. Its methods are called from one thread."""

    @abstractmethod
    def submit_task(self, task: T) -> Callable[[], R]:
        """Add a task. Returns a function that waits for its result, to be called from another thread."""

    @abstractmethod
    def step(self) -> bool:
        """Advance the tasks. Returns False if there was no work left.

        If this raises, the function of each unfinished task must raise `WorkerStoppedError`.
        """

    @abstractmethod
    def needs_task(self) -> bool:
        """Whether it has capacity for another task. This must be true when it has no work left."""


WorkerFactory = Callable[[], Callable[[T], R] | StreamingWorker[T, R]]


class _FunctionWorker(StreamingWorker[T, R]):
    """Runs a plain function on each task as it is submitted."""

    def __init__(self, function: Callable[[T], R]) -> None:
        self._function = function

    def submit_task(self, task: T) -> Callable[[], R]:
        result = self._function(task)
        return lambda: result

    def step(self) -> bool:
        return False

    def needs_task(self) -> bool:
        return True


class TaskExecutor(Generic[T, R]):
    """Builds and runs a worker on one background thread, for callers on any number of other threads.

    CUDA graphs and compiled functions have thread-local state, so the worker never changes threads.
    """

    def __init__(self, build_worker: WorkerFactory[T, R]) -> None:
        self._build_worker = build_worker
        self._requests: queue.SimpleQueue[tuple[T, Future[Callable[[], R]]]] = queue.SimpleQueue()
        self._failure: Future[None] = Future()
        self._thread = Thread(target=self._run_worker, daemon=True)
        self._start_lock = Lock()

    def run_task(self, task: T) -> R:
        """Wait until the worker needs a task, submit `task`, and return its result.

        An error that stops the worker is raised in every call.
        """
        with self._start_lock:
            if self._thread.ident is None:
                self._thread.start()
        submission: Future[Callable[[], R]] = Future()
        self._requests.put((task, submission))
        wait([submission, self._failure], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        if not submission.done():
            self._failure.result()
        try:
            return submission.result()()
        except WorkerStoppedError:
            self._failure.result()
            raise

    def _run_worker(self) -> None:
        try:
            built = self._build_worker()
            worker = built if isinstance(built, StreamingWorker) else _FunctionWorker(built)
            is_busy = False
            while True:
                while worker.needs_task() and not (is_busy and self._requests.empty()):
                    task, submission = self._requests.get()
                    submission.set_result(worker.submit_task(task))
                    is_busy = True
                is_busy = worker.step()
        except BaseException as error:
            self._failure.set_exception(error)
