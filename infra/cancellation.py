"""Cooperative cancellation of background threads, to which Python delivers no signals."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

POLL_INTERVAL_SECONDS = 0.5
"""The maximum time that a cancellable loop should block between checks."""

_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


@contextmanager
def cancel_on(event: threading.Event) -> Iterator[None]:
    """Within the block, `raise_if_cancelled` interrupts this thread once `event` is set."""
    token = _cancel_event.set(event)
    try:
        yield
    finally:
        _cancel_event.reset(token)


def get_cancel_event() -> threading.Event | None:
    """Return the event of this thread's `cancel_on` block, or None outside such a block."""
    return _cancel_event.get()


def raise_if_cancelled() -> None:
    """Raise `KeyboardInterrupt` if this thread's cancel event is set.

    It is raised only once, like a signal, so that the handler can still save a snapshot.
    """
    event = _cancel_event.get()
    if event and event.is_set():
        _cancel_event.set(None)
        raise KeyboardInterrupt
