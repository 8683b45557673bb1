"""The robot's client for `prospect serve`. It needs no torch.

with Client(url, token).open("Wait by the red sofa.") as session:
    while moves := session.step(camera.read()).moves:
        robot.execute(moves)
"""

import contextlib
from collections.abc import Mapping
from typing import Any, Self, TypeVar
from uuid import uuid4

import numpy as np
import urllib3
from pydantic import ValidationError

from prospect.errors import InputError, ProspectError
from prospect.images import ImageFormat, encode_image
from prospect.protocol import (
    ApiResponse,
    CreateSessionResponse,
    ErrorResponse,
    HealthResponse,
    StepResponse,
    is_loopback_host,
)

ResponseT = TypeVar("ResponseT", bound=ApiResponse)


class ServerError(ProspectError):
    """A request failed. `status` is the HTTP status code, or None if there was no valid response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """A connection to the server at `url`, authenticated by `token` unless that is None.

    Every request is idempotent, so one that is lost or takes over `timeout` seconds is sent again, up to
    `retries` times. `certificate` is a PEM file to trust instead of the system's authorities. Plain HTTP to
    another machine exposes `token` and the frames, so such a `url` raises `InputError` unless `trust_network`
    is true.
    """

    def __init__(
        self,
        url: str,
        token: str | None,
        *,
        timeout: float = 10.0,
        retries: int = 5,
        certificate: str | None = None,
        trust_network: bool = False,
    ) -> None:
        _validate_url(url, certificate, trust_network)
        self._url = url.rstrip("/")
        self._headers = {} if token is None else {"Authorization": f"Bearer {token.strip()}"}
        retry_policy = urllib3.Retry(
            retries,
            allowed_methods=None,
            status_forcelist=[408, 502, 503, 504],
            backoff_factor=0.1,
            backoff_max=2,
            raise_on_status=False,
        )
        self._pool = urllib3.PoolManager(timeout=timeout, retries=retry_policy, ca_certs=certificate)

    def get_health(self) -> HealthResponse:
        """Return the server's status. Raises `ServerError` if it does not respond."""
        return _parse_response(HealthResponse, self.send_request("GET", "/health"))

    def open(self, instruction: str) -> "Session":
        """Open and return a session that follows `instruction`. Raises `ServerError` if it is rejected."""
        payload = {"instruction": instruction, "id": str(uuid4())}
        body = self.send_request("POST", "/sessions", json=payload)
        return Session(self, _parse_response(CreateSessionResponse, body))

    def send_request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        json: object = None,
        fields: Mapping[str, Any] | None = None,
    ) -> bytes:
        """Send `body`, `json` or the multipart `fields` to `path`, and return the response's body.

        Raises `ServerError` if the request fails.
        """
        try:
            # A redirect could resend the frame to a URL that was not validated.
            response = self._pool.request(
                method, self._url + path, body, fields, headers=self._headers, json=json, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"No response from {self._url}: {getattr(error, 'reason', error)}") from error
        if response.status < 300:
            return response.data
        try:
            raise ServerError(ErrorResponse.model_validate_json(response.data).detail, response.status)
        except ValidationError:  # For example, a proxy's error page.
            raise ServerError(
                f"{self._url} answered {response.status} {response.reason}.", response.status
            ) from None


class Session:
    """One episode on the server, with the model's `embodiment` and the server's `limits`."""

    def __init__(self, client: Client, response: CreateSessionResponse) -> None:
        self.id = response.id
        self.embodiment = response.embodiment
        self.limits = response.limits
        self.turn = 0
        self._client = client

    def step(self, frame: np.ndarray | bytes, lossless: bool = False) -> StepResponse:
        """Send the current camera frame, and return the actions to execute.

        `frame` is a JPEG or PNG file's bytes, or RGB as uint8 [height, width, 3]. An array is sent as JPEG,
        or as PNG if `lossless` is true. After a `ServerError`, keep the robot still and call again: the
        server processes each turn once.
        """
        image_format: ImageFormat = "png" if lossless else "jpeg"
        image = frame if isinstance(frame, bytes) else _encode_frame(frame, image_format)
        body = self._client.send_request("PUT", f"/sessions/{self.id}/turns/{self.turn}", image)
        response = _parse_response(StepResponse, body)
        self.turn += 1
        return response

    def close(self, success: bool | None = None) -> None:
        """End the session. `success`, if given, first marks its recording as successful or failed.

        Raises `ServerError`, and leaves the session open, if the mark was not stored.
        """
        if success is not None:
            self._client.send_request("PUT", f"/sessions/{self.id}/outcome", json={"success": success})
        with contextlib.suppress(ServerError):  # An unclosed session expires on the server.
            self._client.send_request("DELETE", f"/sessions/{self.id}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _validate_url(url: str, certificate: str | None, trust_network: bool) -> None:
    try:
        parsed_url = urllib3.util.parse_url(url)
    except urllib3.exceptions.LocationParseError:
        raise InputError("`url` is not a valid URL. Give https://HOST:PORT.") from None
    if parsed_url.scheme == "https":
        return
    if certificate:
        raise InputError("`certificate` has no effect unless `url` starts with https://.")
    if not trust_network and not is_loopback_host(parsed_url.host or ""):
        raise InputError(
            f"Plain HTTP to {parsed_url.host} would send the token and the frames unencrypted. "
            "Use an https:// URL, or pass trust_network=True if the network is trusted."
        )


def _parse_response(schema: type[ResponseT], body: bytes) -> ResponseT:
    """Validate `body`, ignoring the fields that a newer server adds at any depth."""
    try:
        return schema.model_validate_json(body, extra="ignore")
    except ValidationError as error:
        raise ServerError(f"The server's response is not in the expected format: {error}") from None


def _encode_frame(frame: np.ndarray, image_format: ImageFormat) -> bytes:
    if frame.dtype != np.uint8 or frame.shape[2:] != (3,):
        raise InputError(f"A frame is RGB, [height, width, 3] in uint8, not {frame.shape} in {frame.dtype}.")
    return encode_image(frame, image_format)
