"""The state that the runs under one root share: its lock, status, log, tracker and cluster."""

import importlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from infra.cluster.log_file import LogFile, open_log_file
from infra.cluster.resources import LaunchableNode, WorkerPoolSpec, has_worker_nodes
from infra.storage.locking import lock_output_directory
from infra.storage.paths import get_s3_path
from infra.tracking.tracker import BACKLOG_FILE, Tracker
from pipelines.core.deletion import complete_deletion
from pipelines.orchestration.inventory import update_index
from pipelines.orchestration.status_file import StatusRecorder, record_status
from prospect.errors import ProspectError

logger = logging.getLogger(__name__)


class RunEnvironment:
    """A context manager that locks `root`, and starts Ray and the tracker on first use.

    Several threads may use it once the main thread has accessed `nodes` and `tracker`.
    """

    log_file: LogFile
    status: StatusRecorder

    def __init__(self, root: Path) -> None:
        self.root = root
        self.failures: dict[str, ProspectError] = {}
        """The errors that another run would repeat, by a digest of the failed output and its settings."""
        self.stop_event = threading.Event()
        """Set when the main thread is interrupted, to stop the other threads."""
        self._exit_stack = ExitStack()
        self._output_locks: dict[Path, threading.Lock] = {}
        self._reserved: Counter[str] = Counter()
        self._release_condition = threading.Condition()

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(lock_output_directory(self.root))
            complete_deletion(self.root)
            self.status = exit_stack.enter_context(record_status(self.root))
            self.log_file = exit_stack.enter_context(open_log_file(self.root))
            self._exit_stack = exit_stack.pop_all()
        return self

    def __exit__(self, *exception_info: object) -> None:
        try:
            if not exception_info[0] and (self.root / BACKLOG_FILE).is_file():
                _ = self.tracker  # Opening the tracker sends the backlog of an earlier outage.
            if not exception_info[0]:
                update_index(self.root)
        finally:
            self._exit_stack.__exit__(*exception_info)  # type: ignore[arg-type]

    @cached_property
    def nodes(self) -> list[dict[str, float]]:
        """The resources of each node. The first access connects to Ray and starts recording workers' logs."""
        from infra.cluster.connection import connect_cluster, require_shared_directory
        from infra.cluster.worker_logs import record_worker_logs

        # Starting Ray is mostly idle time, which overlaps with the equally slow imports.
        import_thread = threading.Thread(target=_import_slow_modules)
        import_thread.start()
        nodes = connect_cluster()
        import_thread.join()
        self._exit_stack.enter_context(record_worker_logs(self.log_file))
        require_shared_directory(self.root)
        if not get_s3_path(self.root) and any(isinstance(node, LaunchableNode) for node in nodes):
            logger.warning("warning: every node that the autoscaler adds must mount %s.", self.root)
        if not has_worker_nodes(nodes):
            logger.warning("The cluster has no worker nodes. Waiting for its autoscaler to add some.")
        return nodes

    @cached_property
    def tracker(self) -> Tracker:
        """The MLflow tracker of the root, opened on first access."""
        return self._exit_stack.enter_context(Tracker(self.root, logger.warning))

    def get_output_lock(self, output_directory: Path) -> threading.Lock:
        """Return the lock to hold while finding or computing an output, so that runs compute it once."""
        return self._output_locks.setdefault(output_directory, threading.Lock())

    @contextmanager
    def reserve_resources(self, pool: WorkerPoolSpec) -> Iterator[None]:
        """Wait until the running stages leave enough CPUs and GPUs for `pool`, and hold them in the block."""
        requested = Counter({"CPU": pool.workers * pool.cpus, "GPU": pool.workers * pool.gpus})
        totals = {name: sum(node.get(name, 0) for node in self.nodes) for name in requested}
        # A pool exceeds the totals only if it waits for unknown nodes. It then runs alone.
        capacity = {name: max(totals[name], requested[name]) + 1e-6 for name in requested}

        def has_capacity() -> bool:
            return all(self._reserved[name] + requested[name] <= capacity[name] for name in capacity)

        with self._release_condition:
            self._release_condition.wait_for(has_capacity)
            if self.stop_event.is_set():
                raise KeyboardInterrupt
            self._reserved += requested
        try:
            yield
        finally:
            with self._release_condition:
                self._reserved -= requested
                self._release_condition.notify_all()


def _import_slow_modules() -> None:
    importlib.import_module("infra.tracking.mlflow_store")
    importlib.import_module("infra.cluster.parallel_map")
