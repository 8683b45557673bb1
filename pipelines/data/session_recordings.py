"""A recorded session: `session.json`, a PNG of each turn's frame and, once it is marked, `outcome.json`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, StrictBool, model_validator

from infra.storage.files import write_json
from prospect.actions import CHUNK_LENGTH, Action
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import read_json
from prospect.protocol import Instruction, StepResponse

SESSION_FILE = "session.json"
OUTCOME_FILE = "outcome.json"
"""A separate file, so that marking a session never races with the server, which rewrites `session.json`."""


class Outcome(BaseModel):
    """The user's assessment of a session, which the server cannot make."""

    success: StrictBool
    """Whether the robot followed the instruction and stopped at the goal."""


class Recording(BaseModel):
    """The content of `session.json`."""

    format: Literal[1] = 1
    instruction: Instruction
    embodiment: Embodiment
    """The embodiment of the checkpoint that served the session."""
    answers: list[StepResponse]

    @model_validator(mode="after")
    def _check_action_chunks(self) -> Self:
        for turn, answer in enumerate(self.answers):
            is_last_turn = turn == len(self.answers) - 1
            ends_session = is_last_turn and answer.ended and len(answer.moves) < CHUNK_LENGTH
            if ends_session:
                is_valid = answer.actions == (*answer.moves, Action.STOP)
            else:
                is_valid = len(answer.moves) == CHUNK_LENGTH
            if not is_valid:
                raise ValueError(f"turn {turn} must be four moves, or fewer and STOP if it ends the session")
        return self

    @property
    def is_stopped_by_model(self) -> bool:
        """Whether the session ended because the model predicted STOP."""
        return any(answer.ended == "stopped" for answer in self.answers)


def get_frame_path(directory: Path, turn: int) -> Path:
    """Return the path of the frame of `turn` in the session `directory`.

    The index after the last turn is the observation after the last chunk, if the robot sent it.
    """
    return directory / f"{turn:04}.png"


def find_recordings(directory: Path) -> list[Path]:
    """Return `[directory]` if it is a session's directory, or else the session directories in it."""
    if (directory / SESSION_FILE).exists():
        return [directory]
    return sorted(path.parent for path in directory.glob(f"*/{SESSION_FILE}"))


def read_recording(directory: Path) -> Recording:
    """Return the session in `directory`. Raises `InputError` if it is invalid or a frame is missing."""
    recording = read_json(directory / SESSION_FILE, Recording)
    for turn in range(len(recording.answers)):
        if not get_frame_path(directory, turn).exists():
            raise InputError(
                f"{get_frame_path(directory, turn)} is missing. Restore it, or remove that session."
            )
    return recording


def read_success_mark(session_directory: Path) -> bool | None:
    """Return whether the session is marked successful or failed, or None if it is unmarked."""
    path = session_directory / OUTCOME_FILE
    return read_json(path, Outcome).success if path.exists() else None


def write_success_mark(session_directory: Path, success: bool) -> None:
    """Mark the session as successful or failed, replacing any earlier mark."""
    write_json(session_directory / OUTCOME_FILE, Outcome(success=success).model_dump())
