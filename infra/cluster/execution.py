"""Executes a Ray Data dataset so that it can be cancelled, and so that no actor outlives it.

Ray Data offers neither through its public interface. This is the only module that uses its internals.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import pyarrow as pa
import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback

from infra.cancellation import get_cancel_event, raise_if_cancelled

_actor_handles: ContextVar[set[Any]] = ContextVar("actor_handles")
"""The actors of the dataset that this thread executes. A callback class cannot take arguments."""


class _CancelledError(Exception):
    """Ends an execution from Ray Data's scheduling thread."""


class _ExecutionMonitor(ExecutionCallback):
    """Ray Data constructs it on the thread that iterates, and calls it on the scheduling thread."""

    def __init__(self) -> None:
        self._cancel_event = get_cancel_event()
        self._actor_handles = _actor_handles.get()

    def on_execution_step(self, executor: Any) -> None:
        for operator in executor._topology:
            for actor_pool in operator.get_autoscaling_actor_pools():
                self._actor_handles.update(actor_pool._actor_to_logical_id)  # Pending ones too.
        if self._cancel_event and self._cancel_event.is_set():
            raise _CancelledError


@contextlib.contextmanager
def iterate_batches(dataset: ray.data.Dataset) -> Iterator[Iterator[pa.Table]]:
    """Yield an iterator over the blocks of `dataset` as they finish. Leaving the block ends all its work."""
    actor_handles: set[Any] = set()
    _actor_handles.set(actor_handles)
    dataset.context.custom_execution_callback_classes = [_ExecutionMonitor]
    batches: Any = iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))
    try:
        with contextlib.closing(batches):
            yield batches
    except _CancelledError:
        raise_if_cancelled()
        raise
    finally:
        # Ray Data only drops its references, and a stored exception or a task in progress keeps an actor.
        for actor in actor_handles:
            ray.kill(actor)
