"""Records a session turn by turn, on a background thread so that responses do not wait for the disk."""

import asyncio
import logging
from concurrent.futures import Executor, Future
from pathlib import Path

import numpy as np

from infra.storage.files import write_bytes, write_json
from pipelines.data.session_recordings import SESSION_FILE, Recording, get_frame_path, write_success_mark
from prospect.embodiment import Embodiment
from prospect.images import encode_image
from prospect.protocol import StepResponse

logger = logging.getLogger(__name__)


class Recorder:
    """Writes one session to `directory`, using the threads of `executor`.

    The directory is a valid recording after every turn, so a crash loses at most the last turn.
    """

    def __init__(self, directory: Path, instruction: str, embodiment: Embodiment, executor: Executor) -> None:
        self._executor = executor
        self._directory = directory
        self._recording = Recording(instruction=instruction, embodiment=embodiment, answers=[])
        self._pending_write: Future[None] | None = None
        self._is_finished = False

    async def record_turn(self, frame: np.ndarray, response: StepResponse | None) -> None:
        """Start writing `frame` and `response`.

        A frame whose `response` is None is the view after the last chunk, and finishes the recording.
        """
        await self.flush_writes()  # Backpressure: with a slow disk, a queue would exhaust memory.
        if not self._is_finished:
            self._pending_write = self._executor.submit(self._write_turn, frame, response)

    async def mark_success(self, success: bool) -> None:
        """Store whether the session was successful. Raises `StorageError` if the mark cannot be written."""
        await self.flush_writes()
        await asyncio.wrap_future(self._executor.submit(write_success_mark, self._directory, success))

    async def flush_writes(self) -> None:
        """Wait until the pending write, if any, has finished."""
        if self._pending_write and not self._pending_write.done():
            await asyncio.wrap_future(self._pending_write)

    def _write_turn(self, frame: np.ndarray, response: StepResponse | None) -> None:
        self._is_finished = response is None
        try:
            frame_path = get_frame_path(self._directory, len(self._recording.answers))
            write_bytes(frame_path, encode_image(frame, "png"))
            if response:
                self._recording.answers.append(response)
                write_json(self._directory / SESSION_FILE, self._recording.model_dump(mode="json"))
        except Exception as error:  # No storage error may interrupt the session.
            self._is_finished = True
            logger.error("Recording to %s stopped: %s", self._directory, error)
