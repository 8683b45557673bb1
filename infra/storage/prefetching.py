"""Maps that overlap the latency of storage requests."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from infra.storage.paths import get_s3_path

T = TypeVar("T")
R = TypeVar("R")


MAX_CONCURRENT_REQUESTS = 16
"""The number of concurrent requests to use for many small objects."""


def map_io(function: Callable[[T], R], items: Iterable[T], *paths: Path) -> Iterator[R]:
    """Map `function` over `items` in order, concurrently if any of the `paths` that it accesses is on S3."""
    if not any(map(get_s3_path, paths)):
        return map(function, items)
    return prefetch_map(function, items, MAX_CONCURRENT_REQUESTS, 4 * MAX_CONCURRENT_REQUESTS)


def prefetch_map(
    function: Callable[[T], R], items: Iterable[T], thread_count: int, depth: int
) -> Iterator[R]:
    """Map `function` over `items` in order, on `thread_count` threads, at most `depth` items in advance."""
    pool = ThreadPoolExecutor(thread_count)
    pending = collections.deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
