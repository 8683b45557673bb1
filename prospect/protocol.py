"""The HTTP API's request and response schemas. Clients ignore unknown fields in a response."""

import ipaddress
from typing import Annotated, Literal
from uuid import UUID, uuid4

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    StringConstraints,
)

from prospect.actions import Action, Chunk
from prospect.embodiment import Embodiment
from prospect.instructions import find_encoding_problem, has_visible_text
from prospect.settings import Settings

DEFAULT_PORT = 5801
"""The same port as StreamVLN's server."""

Instruction = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
EndReason = Literal["stopped", "spinning", "step_limit", "fault", "closed"]
"""`stopped` means that the model chose STOP. In the other cases the server ended the session."""


def validate_instruction(text: str) -> str:
    """Return `text` without surrounding whitespace.

    Raises `ValueError` if it has no visible letter, digit, punctuation or symbol, or is not valid Unicode.
    """
    problem = find_encoding_problem(text)
    if problem:
        raise ValueError(f"The instruction {problem}.")
    if not has_visible_text(text):
        raise ValueError("The instruction has no visible text.")
    return text.strip()


def is_loopback_host(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. No name is resolved."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Limits(Settings):
    """The server's limits on sessions and requests."""

    # Clients up to 0.4.0 reject a response whose `limits` has a new field.
    max_sessions: PositiveInt = 16
    """Maximum number of active sessions."""
    max_steps: PositiveInt = 500
    """Maximum number of actions in a session."""
    max_spin: PositiveFloat = 720.0
    """Maximum degrees of turning, in either direction, without a forward step."""
    max_instruction_bytes: PositiveInt = 4096
    """Maximum size of an instruction, in UTF-8 bytes."""
    max_upload_bytes: PositiveInt = 2**24
    """Maximum size of a request's body, in bytes."""
    max_pixels: PositiveInt = 2**25
    """Maximum number of pixels in an uploaded frame."""
    upload_seconds: PositiveFloat = 60.0
    """Seconds in which a request's body must arrive."""
    idle_seconds: PositiveFloat = 300.0
    """Seconds without a turn after which a session expires."""


class CreateSessionRequest(Settings):
    """The body of `POST /sessions`."""

    instruction: Annotated[Instruction, AfterValidator(validate_instruction)]
    id: UUID = Field(default_factory=uuid4)
    """The session's id. If the client supplies a random one, repeating the request is idempotent."""


class OutcomeRequest(Settings):
    """The body of `PUT /sessions/ID/outcome`."""

    success: StrictBool
    """Whether the robot followed the instruction and stopped at the goal."""


class ApiResponse(BaseModel):
    """The base of all responses."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class CreateSessionResponse(ApiResponse):
    """The response to `POST /sessions`."""

    id: UUID
    embodiment: Embodiment
    """The camera that the model was trained with, and the sizes of its actions."""
    limits: Limits


class Timing(ApiResponse):
    """The latency of one turn on the server."""

    server_ms: float
    """Milliseconds from the frame's arrival to the response."""
    model_ms: float
    """Milliseconds that the model's forward pass took."""
    batch: int
    """Number of sessions in that forward pass."""


class StepResponse(ApiResponse):
    """The response to `PUT /sessions/ID/turns/N`."""

    turn: int
    actions: Chunk
    """Four actions, or fewer ending in STOP: 0 stop, 1 forward, 2 left, 3 right."""
    probability: float | None = None
    """The model's probability of this chunk. Null if the server issued the STOP."""
    timing: Timing | None = None
    """The turn's latency. Null if the model produced no output."""
    ended: EndReason | str | None = None
    """Why the session ended. Once it is set, every later turn returns STOP. A newer server may add values."""
    reason: str | None = None
    """Why the session ended, as a sentence."""

    @property
    def moves(self) -> Chunk:
        """`actions` without STOP. It is empty if the robot has nothing to execute."""
        return tuple(action for action in self.actions if action != Action.STOP)


class HealthResponse(ApiResponse):
    """The response to `GET /health`."""

    ready: bool
    sessions: int
    """Number of active sessions."""


class ErrorResponse(ApiResponse):
    """The body of every error response."""

    detail: str
    action: Chunk = (Action.STOP,)
    """STOP, for StreamVLN's client, which ignores the HTTP status."""
