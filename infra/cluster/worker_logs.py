"""Records the standard output and standard error of Ray's workers in a file instead of on the terminal."""

import functools
import gc
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray._private.ray_constants import LOG_PREFIX_EVENT_SUMMARY
from ray._private.ray_logging import global_worker_stdstream_dispatcher

from infra.cluster.log_file import LogFile
from infra.garbage_collection import GC_ALLOCATION_THRESHOLD
from infra.log_handlers import PACKAGE_LOGGER_NAMES

DRAIN_SECONDS = 0.5
"""The time allowed for the last lines to arrive. Ray polls the workers' output every 0.1 seconds."""
LOG_LEVEL_NOTICE = "Set ray log level from environment variable"
"""Ray prints this for every process that it starts."""


def build_worker_setup_hook() -> Callable[[], None]:
    """Return a function that sets a worker's GC threshold and prints the packages' records from INFO up."""

    # A nested function is pickled by value. A node that lacks this package therefore still starts its
    # workers, and the preflight check can report it.
    def configure_worker() -> None:
        gc.set_threshold(GC_ALLOCATION_THRESHOLD)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
        for name in PACKAGE_LOGGER_NAMES:
            package_logger = logging.getLogger(name)
            package_logger.setLevel(logging.INFO)
            package_logger.addHandler(handler)
            package_logger.propagate = False  # Ray Train's root handler would print each record again.

    return configure_worker


def disable_terminal_forwarding() -> None:
    """Remove the handler with which `ray.init(log_to_driver=True)` prints the workers' output."""
    global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")


@contextmanager
def record_worker_logs(log_file: LogFile) -> Iterator[None]:
    """Append the workers' output to `log_file` during the block."""
    name = log_file.path.name
    global_worker_stdstream_dispatcher.add_handler(name, functools.partial(_append_batch, log_file))
    try:
        yield
    finally:
        try:
            time.sleep(DRAIN_SECONDS)
        finally:
            global_worker_stdstream_dispatcher.remove_handler(name)


def _append_batch(log_file: LogFile, batch: Mapping[str, Any]) -> None:
    """Append a batch from Ray's log monitor."""
    lines = [line for line in batch["lines"] if LOG_LEVEL_NOTICE not in line]
    if batch["pid"] == "autoscaler":  # Keep its scaling events, but not its periodic status tables.
        lines = [line for line in lines if LOG_PREFIX_EVENT_SUMMARY in line]
    log_file.append_worker_lines(f"{batch['ip']} pid={batch['pid']}", bool(batch.get("is_err")), lines)
