"""Policies that a server runs: through our session API, or through StreamVLN's `/eval_vln`."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, StrictInt, ValidationError

from infra.storage.paths import resolve_path
from pipelines.config.stages.policies import STREAMVLN_PATH, ServerSettings
from prospect.actions import CHUNK_LENGTH
from prospect.client import Client, ServerError, Session
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import read_text
from prospect.images import encode_image
from prospect.tokens import TOKEN_VARIABLE, read_token

PROBE_TIMEOUT_SECONDS = 10.0
RETRY_COUNT = 5
FAILED_END_REASONS = "fault", "closed"
"""The server returns STOP in these cases too, but that STOP must not be scored."""


@dataclass(frozen=True)
class ServerConnection:
    """What a worker needs to reach a server. It is passed to workers in memory, and never stored."""

    url: str
    settings: ServerSettings
    token: str | None = field(repr=False)

    @classmethod
    def from_settings(cls, url: str, settings: ServerSettings) -> Self:
        """Read the token and check the certificate on the driver. Raises `InputError`."""
        if settings.certificate:
            path = resolve_path(settings.certificate)
            if "-----BEGIN" not in read_text(path):
                raise InputError(f"policy_settings.certificate must be a PEM file, which {path} is not.")
            settings = settings.copy_with_overrides({"certificate": str(path)})
        # StreamVLN's server has no token, so the default file's is not disclosed to it.
        has_token = settings.token_file or TOKEN_VARIABLE in os.environ or not url.endswith(STREAMVLN_PATH)
        return cls(url, settings, read_token(settings.token_file)[0] if has_token else None)

    def create_client(self, retries: int, max_timeout: float = math.inf) -> Client:
        """Return a client with its own connection, whose timeout is at most `max_timeout` seconds."""
        settings = self.settings
        return Client(
            self.url,
            self.token,
            timeout=min(settings.timeout, max_timeout),
            retries=retries,
            certificate=settings.certificate,
            trust_network=settings.trust_network,
        )

    @contextlib.contextmanager
    def redact_errors(self) -> Iterator[None]:
        """Remove the token from a `ServerError` of the block, in case the server has repeated it."""
        try:
            yield
        except ServerError as error:
            message = str(error).replace(self.token, "TOKEN") if self.token else str(error)
            raise ServerError(message, error.status) from None


class ServerCapabilities(NamedTuple):
    """What a server can evaluate."""

    session_count: int
    """The number of episodes that it can run at once."""
    embodiment: Embodiment | None = None
    """The embodiment of its model, if it reports one."""
    max_steps: int | None = None


class SessionPolicy:
    """Opens one session for each episode, and sends a step's frames concurrently for the server to batch."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection

    def probe_server(self) -> ServerCapabilities:
        """Open and close one session. Raises `InputError` if the server is unreachable or rejects it."""
        with _translate_probe_errors(self._connection):
            client = self._connection.create_client(0, PROBE_TIMEOUT_SECONDS)
            active_count = client.get_health().sessions
            with client.open("Stop.") as session:
                free_count = max(1, session.limits.max_sessions - active_count)
                return ServerCapabilities(free_count, session.embodiment, session.limits.max_steps)

    def start(self, instruction: str) -> Session:
        """Open the session of an episode."""
        with self._connection.redact_errors():
            return self._connection.create_client(RETRY_COUNT).open(instruction)

    def step(self, states: Sequence[Session], frames: np.ndarray) -> list[Sequence[int]]:
        """Return the server's actions for each session's frame."""
        with self._connection.redact_errors(), ThreadPoolExecutor(len(states)) as executor:
            return list(executor.map(self._step_session, states, frames))

    def finish(self, state: Session) -> None:
        """Close the session, which frees it for another episode."""
        state.close()

    def _step_session(self, session: Session, frame: np.ndarray) -> Sequence[int]:
        response = session.step(frame, lossless=self._connection.settings.frames == "png")
        _check_end_reason(response.ended, response.reason)
        return response.actions


@dataclass
class _StreamVlnState:
    instruction: str
    is_first_turn: bool = True


class _StreamVlnResponse(BaseModel):
    action: list[StrictInt]
    ended: str | None = None
    """Only `prospect serve` sends this and `reason`."""
    reason: str | None = None


class StreamVlnPolicy:
    """Runs one episode at a time, because the server has a single session that `reset` replaces."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection
        # A repeated request would advance the server's episode twice.
        self._client = connection.create_client(retries=0)

    def probe_server(self) -> ServerCapabilities:
        """Check the route with a GET, which leaves the server's session unchanged. Raises `InputError`."""
        with _translate_probe_errors(self._connection):
            try:
                self._connection.create_client(0, PROBE_TIMEOUT_SECONDS).send_request("GET", "")
            except ServerError as error:
                if error.status in (None, 401, 403):  # Any other status may only mean that it needs POST.
                    raise
        return ServerCapabilities(session_count=1)

    def start(self, instruction: str) -> _StreamVlnState:
        """Return the state of an episode, whose first request resets the server."""
        return _StreamVlnState(instruction)

    def step(self, states: Sequence[_StreamVlnState], frames: np.ndarray) -> list[Sequence[int]]:
        """Return the server's first `CHUNK_LENGTH` actions, since it counts that many steps per request."""
        (state,) = states
        image_format = self._connection.settings.frames
        image = encode_image(frames[0, ..., ::-1], image_format)  # The server expects BGR.
        flags = {"reset": state.is_first_turn, "instruction": state.instruction}
        fields = {"json": json.dumps(flags), "image": ("rgb_image", image, f"image/{image_format}")}
        with self._connection.redact_errors():
            body = self._client.send_request("POST", "", fields=fields)
        state.is_first_turn = False
        try:
            response = _StreamVlnResponse.model_validate_json(body)
        except ValidationError:
            raise ServerError('The server\'s response does not have the form {"action": [CODES]}.') from None
        _check_end_reason(response.ended, response.reason)
        return [response.action[:CHUNK_LENGTH]]


def build_server_policy(connection: ServerConnection) -> SessionPolicy | StreamVlnPolicy:
    """Return the policy for the protocol that the URL of `connection` implies."""
    policy_class = StreamVlnPolicy if connection.url.endswith(STREAMVLN_PATH) else SessionPolicy
    return policy_class(connection)


def _check_end_reason(end_reason: str | None, message: str | None) -> None:
    if end_reason in FAILED_END_REASONS:
        raise ServerError(f"The server ended the session ({end_reason}). {message or ''}".rstrip())


@contextlib.contextmanager
def _translate_probe_errors(connection: ServerConnection) -> Iterator[None]:
    try:
        with connection.redact_errors():
            yield
    except ServerError as error:
        advice_by_status: dict[int | None, str] = {
            401: f"\nPut the server's token in {TOKEN_VARIABLE}, or set policy_settings.token_file.",
            404: f"\nFor StreamVLN's server, end the URL in {STREAMVLN_PATH}.",
        }
        message = str(error) if error.status != 401 else "The token is missing or wrong."
        advice = advice_by_status.get(error.status, "")
        raise InputError(f"The server {connection.url} cannot be evaluated: {message}{advice}") from None
