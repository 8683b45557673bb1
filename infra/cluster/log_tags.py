"""Tags that attribute a log line to a stage, even if several stages run at once. This does not import Ray."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

TAG_MARKER = ":prospect_log_tag:"
"""Precedes a tag in a worker's output. The driver applies that tag to the stream's later lines."""

_log_tag: ContextVar[str | None] = ContextVar("log_tag", default=None)


@contextmanager
def use_log_tag(tag: str) -> Iterator[None]:
    """Within the block, `get_log_tag` returns `tag` in this thread."""
    token = _log_tag.set(tag)
    try:
        yield
    finally:
        _log_tag.reset(token)


def get_log_tag() -> str | None:
    """Return the tag of this thread's `use_log_tag` block, or None outside such a block."""
    return _log_tag.get()


def tag_worker_output(tag: str | None) -> None:
    """Attribute this worker process's later output to `tag`, the driver's `get_log_tag()`."""
    if tag:
        for stream in sys.stdout, sys.stderr:
            print(f"{TAG_MARKER}{tag}\n", end="", file=stream, flush=True)
