"""Checks each request's token before its body is read, and limits the body's size and upload time."""

import asyncio
import base64
import json
import secrets
from collections.abc import Mapping

from fastapi import HTTPException, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prospect.protocol import ErrorResponse, Limits

PUBLIC_PATHS = "/health", "/openapi.json"


def build_error_response(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return a JSON response with `status` whose body is an `ErrorResponse` with `detail`."""
    return Response(json.dumps(dict(ErrorResponse(detail=detail))), status, headers, "application/json")


def parse_credentials(headers: Headers) -> tuple[bytes, bytes]:
    """Return the robot's name and its token, each empty if `headers` lack it.

    HTTP libraries convert `NAME:TOKEN@` in a URL to Basic authentication.
    """
    scheme, _, value = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return b"", value.strip().encode()
    try:
        name, _, token = base64.b64decode(value if scheme.lower() == "basic" else "").partition(b":")
    except ValueError:
        return b"", b""
    return name, token


class AuthMiddleware:
    """Requires `token` on every path but `PUBLIC_PATHS`, and applies the upload limits in `limits`."""

    def __init__(self, app: ASGIApp, token: str, limits: Limits) -> None:
        self._app = app
        self._token = token.encode()
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        _, token = parse_credentials(headers)
        if secrets.compare_digest(token, self._token):
            declared_bytes = int(headers.get("content-length", 0))
            return await self._app(scope, self._limit_body(receive, declared_bytes), send)
        advice = "Send `Authorization: Bearer TOKEN`, or put `NAME:TOKEN@` in the URL."
        response = build_error_response(
            401, f"The token is missing or wrong. {advice}", {"WWW-Authenticate": "Bearer"}
        )
        return await response(scope, receive, send)

    def _limit_body(self, receive: Receive, declared_bytes: int) -> Receive:
        max_bytes = self._limits.max_upload_bytes
        timeout_seconds = self._limits.upload_seconds
        received_bytes = 0
        deadline = asyncio.get_running_loop().time() + timeout_seconds

        def check_size(size: int) -> None:
            if size > max_bytes:
                raise HTTPException(413, f"The request is over {max_bytes:,} bytes. Send a smaller one.")

        async def receive_with_limits() -> Message:
            nonlocal received_bytes
            check_size(declared_bytes)
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                detail = f"The request took over {timeout_seconds:g} s to arrive. Send it again."
                raise HTTPException(408, detail, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The connection was lost before the request's end.")
            received_bytes += len(message.get("body", b""))
            check_size(received_bytes)
            return message

        return receive_with_limits
