"""The session API."""

from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Path, Request

from pipelines.serve.sessions import SessionManager
from prospect.protocol import CreateSessionRequest, CreateSessionResponse, OutcomeRequest, StepResponse

_BINARY_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
_IMAGE_BODY_SCHEMA = {
    "requestBody": {"required": True, "content": {"image/jpeg": _BINARY_SCHEMA, "image/png": _BINARY_SCHEMA}}
}


def build_session_routes(sessions: SessionManager) -> APIRouter:
    """Return the router for the `/sessions` routes, which operate on `sessions`."""
    router = APIRouter(prefix="/sessions")

    @router.post("", status_code=201)
    async def open_session(body: CreateSessionRequest) -> CreateSessionResponse:
        sessions.open_session(body.id, body.instruction)
        return CreateSessionResponse(id=body.id, embodiment=sessions.embodiment, limits=sessions.limits)

    @router.put("/{id}/turns/{turn}", openapi_extra=_IMAGE_BODY_SCHEMA)
    async def take_turn(
        id: UUID, turn: Annotated[int, Path(ge=0, lt=2**31)], request: Request
    ) -> StepResponse:
        """Return the actions for a JPEG or PNG. Turns count from 0, and repeating one is idempotent."""
        return await sessions.get_session(id).process_turn(turn, await request.body())

    @router.put("/{id}/outcome", status_code=204)
    async def mark_outcome(id: UUID, outcome: OutcomeRequest) -> None:
        """Mark the session's recording as successful or failed. The last mark applies."""
        await sessions.get_session(id).mark_success(outcome.success)

    @router.delete("/{id}", status_code=204)
    async def close_session(id: UUID) -> None:
        await sessions.close_session(id)

    return router
