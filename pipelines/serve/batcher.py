"""Runs the agent on one thread. Frames that arrive during a forward pass are batched into the next."""

import asyncio
import logging
import queue
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from model.agent import Agent, Stream
from prospect.actions import Chunk
from prospect.embodiment import Camera

logger = logging.getLogger(__name__)


@dataclass
class StreamHandle:
    """Refers to one session's stream. Only the agent's thread creates, uses or releases `stream`."""

    instruction: str
    stream: Stream | None = None


class InferenceResult(NamedTuple):
    """The chunk for one frame and its probability, with the duration and batch size of its forward pass."""

    chunk: Chunk
    probability: float
    seconds: float
    batch_size: int


class InferenceRequest(NamedTuple):
    """A `frame`, uint8 RGB [height, width, 3], and the future that receives its result."""

    handle: StreamHandle
    frame: np.ndarray
    future: Future[InferenceResult | None]


class Batcher:
    """Batches concurrent requests to `agent`."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._executor = ThreadPoolExecutor(1, "agent")
        self._pending_requests: queue.SimpleQueue[InferenceRequest] = queue.SimpleQueue()

    def warm_up(self, camera: Camera, max_batch_size: int) -> None:
        """Block until the agent has warmed up for batches of up to `max_batch_size` frames from `camera`."""
        self._executor.submit(self._agent.warm_up, camera, max_batch_size).result()

    async def step(self, handle: StreamHandle, frame: np.ndarray) -> InferenceResult | None:
        """Return the result for `frame`, uint8 RGB [height, width, 3], or None if the model failed."""
        future: Future[InferenceResult | None] = Future()
        future.set_running_or_notify_cancel()  # A shutdown must not cancel it while it is in use.
        self._pending_requests.put(InferenceRequest(handle, frame, future))
        self._executor.submit(self._process_pending_requests)
        return await asyncio.wrap_future(future)

    def release_stream(self, handle: StreamHandle) -> None:
        """Free the model state of `handle` on the agent's thread."""
        self._executor.submit(setattr, handle, "stream", None)

    def _process_pending_requests(self) -> None:
        requests = [self._pending_requests.get() for _ in range(self._pending_requests.qsize())]
        if not requests:
            return
        for request, result in zip(requests, self._infer_with_retry(requests), strict=True):
            request.future.set_result(result)

    def _infer_with_retry(self, requests: list[InferenceRequest]) -> list[InferenceResult | None]:
        """Run one batch. A failed forward pass changes no stream, so each request is then retried alone."""
        try:
            return self._infer_batch(requests)
        except Exception:
            logger.exception("A forward pass for %d robots failed.", len(requests))
        return [self._infer_with_retry([request])[0] for request in requests] if len(requests) > 1 else [None]

    def _infer_batch(self, requests: list[InferenceRequest]) -> list[InferenceResult | None]:
        start_time = time.perf_counter()
        streams = []
        for handle, _, _ in requests:
            handle.stream = handle.stream or self._agent.start(handle.instruction)
            streams.append(handle.stream)
        decisions = self._agent.step(streams, np.stack([request.frame for request in requests]))
        seconds = time.perf_counter() - start_time
        results: list[InferenceResult | None] = []
        for decision in decisions:
            if np.isfinite(decision.logits).all():
                probability = decision.probability(decision.chunk)
                results.append(InferenceResult(decision.chunk, probability, seconds, len(streams)))
            else:
                results.append(None)
        if None in results:
            logger.error("The model's logits are not finite. Check the checkpoint's weights.")
        return results
