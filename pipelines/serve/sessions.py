"""The state of each robot's session, and the table of sessions. All of it runs on the event loop."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

import numpy as np
from fastapi import HTTPException

from model.agent import Agent
from pipelines.serve.action_limiter import END_REASON_MESSAGES, ActionLimiter
from pipelines.serve.batcher import Batcher, StreamHandle
from pipelines.serve.images import read_upload
from pipelines.serve.instructions import check_instruction_size
from pipelines.serve.recorder import Recorder
from prospect.actions import Action, Chunk
from prospect.embodiment import Embodiment
from prospect.errors import StorageError
from prospect.protocol import EndReason, Limits, StepResponse, Timing

logger = logging.getLogger(__name__)


class Session:
    """One robot's episode. `name` identifies it in the log, and is the directory name of its recording."""

    def __init__(
        self, manager: "SessionManager", name: str, instruction: str, recorder: Recorder | None
    ) -> None:
        self.instruction = instruction
        self.end_reason: EndReason | None = None
        self._name = name
        self._recorder = recorder
        self._batcher = manager.batcher
        self._limits = manager.limits
        self._decode_frame = manager.decode_frame
        self._stream_handle = StreamHandle(instruction)
        self._limiter = ActionLimiter(manager.limits, manager.embodiment.turn)
        self._responses: list[StepResponse] = []
        self._last_used_time = time.monotonic()
        self._lock = asyncio.Lock()

    @property
    def is_expired(self) -> bool:
        """Whether no request is in progress and the last was over `limits.idle_seconds` ago."""
        return not self._lock.locked() and time.monotonic() - self._last_used_time > self._limits.idle_seconds

    async def process_turn(self, turn: int, image: bytes) -> StepResponse:
        """Return the response to `turn`, given its encoded `image`. A repeated turn gets the same response.

        A rejected request changes nothing, not even the time at which the session expires.
        """
        arrival_time = time.perf_counter()
        async with self._lock:
            next_turn = len(self._responses)
            if turn < next_turn:
                self._last_used_time = time.monotonic()
                return self._responses[turn]
            if turn > next_turn and not self.end_reason:
                raise HTTPException(409, f"This session is at turn {next_turn}, not {turn}. Send that turn.")
            return await self._process_frame(turn, await self._decode_frame(image), arrival_time)

    async def take_next_turn(self, frame: np.ndarray, arrival_time: float) -> StepResponse:
        """Return the response to a decoded `frame`. `arrival_time` is from `time.perf_counter`."""
        async with self._lock:
            return await self._process_frame(len(self._responses), frame, arrival_time)

    async def mark_success(self, success: bool) -> None:
        """Mark the recording as successful or failed. Raises `HTTPException` if the mark is not stored."""
        if not self._recorder:
            raise HTTPException(409, "The server has no recording to mark. Start it with --record.")
        async with self._lock:
            try:
                await self._recorder.mark_success(success)
            except StorageError as error:
                logger.error("%s was not marked: %s", self._name, error)
                raise HTTPException(500, "The mark was not stored. The server's log has the cause.") from None

    async def close(self) -> None:
        """End the session, and wait until its recording is written."""
        async with self._lock:
            self._end_session(self.end_reason or "closed")
            if self._recorder:
                await self._recorder.flush_writes()

    async def _process_frame(self, turn: int, frame: np.ndarray, arrival_time: float) -> StepResponse:
        response = None if self.end_reason else await self._compute_response(frame, arrival_time)
        if self._recorder:
            await self._recorder.record_turn(frame, response)
        self._last_used_time = time.monotonic()
        return response or StepResponse(
            turn=turn, actions=(Action.STOP,), ended=self.end_reason, reason=self._end_message
        )

    async def _compute_response(self, frame: np.ndarray, arrival_time: float) -> StepResponse:
        result = await self._batcher.step(self._stream_handle, frame)
        probability = None
        timing = None
        if result is None:
            actions: Chunk = (Action.STOP,)
            self._end_session("fault")
        else:
            actions, end_reason = self._limiter.limit_chunk(result.chunk)
            if end_reason:
                self._end_session(end_reason)
            if end_reason in (None, "stopped"):  # Otherwise the limiter has changed the model's chunk.
                probability = result.probability
            server_seconds = time.perf_counter() - arrival_time
            timing = Timing(
                server_ms=1e3 * server_seconds, model_ms=1e3 * result.seconds, batch=result.batch_size
            )
        response = StepResponse(
            turn=len(self._responses),
            actions=actions,
            probability=probability,
            timing=timing,
            ended=self.end_reason,
            reason=self._end_message,
        )
        self._responses.append(response)
        return response

    def _end_session(self, end_reason: EndReason) -> None:
        if not self.end_reason:
            self.end_reason = end_reason
            self._batcher.release_stream(self._stream_handle)
            logger.info("%s ended: %s", self._name, self._end_message)

    @property
    def _end_message(self) -> str | None:
        return self.end_reason and END_REASON_MESSAGES[self.end_reason].format(**self._limits.model_dump())


class SessionManager:
    """The sessions of one `agent`, which are recorded under `record_directory` if that is not None.

    An ended session holds no model state, does not count towards `limits.max_sessions`, and responds with
    STOP until it expires.
    """

    def __init__(
        self, agent: Agent, embodiment: Embodiment, limits: Limits, record_directory: Path | None
    ) -> None:
        self.embodiment = embodiment
        self.limits = limits
        self.batcher = Batcher(agent)
        self._record_directory = record_directory
        self._record_executor = ThreadPoolExecutor(thread_name_prefix="recorder")
        self._sessions: dict[UUID, Session] = {}

    def warm_up(self) -> None:
        """Block until the agent has warmed up for `limits.max_sessions` concurrent sessions."""
        self.batcher.warm_up(self.embodiment.camera, self.limits.max_sessions)

    @property
    def active_count(self) -> int:
        """The number of sessions that have not ended."""
        return sum(not session.end_reason for session in self._sessions.values())

    async def decode_frame(self, image: bytes, bgr: bool = False) -> np.ndarray:
        """Return an uploaded image as the model's RGB frame. Raises `HTTPException` if it is invalid."""
        return await asyncio.to_thread(
            read_upload, image, self.embodiment.camera, self.limits.max_pixels, bgr
        )

    def open_session(self, key: UUID, instruction: str) -> None:
        """Open a session under `key` unless it exists. Raises `HTTPException` if it cannot be admitted."""
        if key not in self._sessions:
            self._check_admission(key, instruction)
            self._sessions[key] = self._create_session(instruction)
        self.get_session(key, instruction)

    async def reset_session(self, key: UUID, instruction: str) -> Session:
        """Return a new session under `key`. The previous one is closed only if the new one is admitted."""
        self._check_admission(key, instruction)
        previous_session = self._sessions.get(key)
        session = self._create_session(instruction)
        self._sessions[key] = session
        if previous_session:
            await previous_session.close()
        return session

    def get_session(self, key: UUID, instruction: str | None = None) -> Session:
        """Return the session under `key`.

        Raises `HTTPException` if there is none, or if `instruction` is given and differs from the
        session's.
        """
        session = self._sessions.get(key)
        if not session:
            raise HTTPException(404, "There is no such session. It may have expired. Open a new one.")
        if instruction not in (None, session.instruction):
            raise HTTPException(409, "That session has another instruction. Open a new one.")
        return session

    async def close_session(self, key: UUID) -> None:
        """Close and remove the session under `key`, if it exists."""
        session = self._sessions.pop(key, None)
        if session:
            await session.close()

    async def close_matching(self, predicate: Callable[[Session], bool]) -> None:
        """Close and remove every session for which `predicate` is true."""
        keys = [key for key, session in self._sessions.items() if predicate(session)]
        await asyncio.gather(*map(self.close_session, keys))

    async def run_expiry_loop(self) -> None:
        """Close expired sessions periodically, until the task is cancelled."""
        while True:
            await asyncio.sleep(min(self.limits.idle_seconds / 4, 1))
            await self.close_matching(lambda session: session.is_expired)

    def _create_session(self, instruction: str) -> Session:
        name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
        recorder = None
        if self._record_directory:
            recorder = Recorder(
                self._record_directory / name, instruction, self.embodiment, self._record_executor
            )
        logger.info("%s opened: %r", name, instruction)
        return Session(self, name, instruction, recorder)

    def _check_admission(self, key: UUID, instruction: str) -> None:
        """Raise `HTTPException` unless the limits allow a new session that replaces any under `key`."""
        check_instruction_size(instruction, self.limits)
        replaces_active_session = key in self._sessions and not self._sessions[key].end_reason
        if not replaces_active_session and self.active_count >= self.limits.max_sessions:
            raise HTTPException(
                429, f"All {self.limits.max_sessions} sessions are in use. Close one, or try again later."
            )
