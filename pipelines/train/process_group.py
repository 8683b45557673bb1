"""The training process group, and a barrier that keeps waits for storage out of its collectives."""

import math
import time
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
"""The timeout of the rendezvous and of each collective. It allows for a rank that is compiling kernels."""
MIN_POLL_SECONDS = 1e-4
MAX_POLL_SECONDS = 1e-2
BARRIER_KEY = "prospect/barrier_arrivals"


def init_process_group(backend: str, store: distributed.Store, rank: int, world_size: int) -> None:
    """Join the default process group as `rank`, through the rendezvous `store`, with `COLLECTIVE_TIMEOUT`."""
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT
    )


def wait_for_ranks() -> None:
    """A barrier without a timeout. Call it between any storage access and the next collective.

    It polls the rendezvous store, so no collective is pending. If a rank dies, Ray Train stops the others.
    """
    store = distributed.distributed_c10d._get_default_store()
    world_size = distributed.get_world_size()
    arrival_count = store.add(BARRIER_KEY, 1)
    expected_count = math.ceil(arrival_count / world_size) * world_size
    delay_seconds = MIN_POLL_SECONDS
    while arrival_count < expected_count:
        time.sleep(delay_seconds)
        delay_seconds = min(1.5 * delay_seconds, MAX_POLL_SECONDS)
        arrival_count = store.add(BARRIER_KEY, 0)


def gather_objects(value: T) -> list[T]:
    """Return each rank's `value`. It waits for them without a timeout, which rollouts could outlast."""
    wait_for_ranks()
    values: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values
