"""Lets a training worker save a snapshot on SIGTERM. Ray Train detects only the draining of a whole node."""

import signal
import threading

SIGTERM_RECEIVED = threading.Event()


def install_sigterm_handler() -> None:
    """Make SIGTERM set `SIGTERM_RECEIVED` instead of ending the process. Call this in the main thread."""
    signal.signal(signal.SIGTERM, lambda *_: SIGTERM_RECEIVED.set())
