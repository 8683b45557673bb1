"""The `/eval_vln` route, for StreamVLN's unmodified client, whose only setting is the URL."""

import time
import uuid
from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, UploadFile
from pydantic import BaseModel, Json

from pipelines.serve.instructions import parse_url_instruction, resolve_instruction
from pipelines.serve.middleware import parse_credentials
from pipelines.serve.sessions import SessionManager
from prospect.actions import Chunk
from prospect.embodiment import Embodiment
from prospect.protocol import StepResponse

CLIENT_STEP_METRES = 0.25
CLIENT_TURN_DEGREES = 15.0
"""The sizes of that client's actions, which are fixed in its code."""
_QUERY_SCHEMA = {"parameters": [{"name": "instruction", "in": "query", "schema": {"type": "string"}}]}


class StreamVlnFlags(BaseModel):
    """The `json` form field of a request. `reset` starts a new session."""

    reset: bool
    instruction: str | None = None
    """One version of the client sends the text of its ROS topic `/instruction` here."""


class StreamVlnResponse(StepResponse):
    """A `StepResponse` with the fields that StreamVLN's client needs."""

    action: Chunk
    """`actions`, under the name that the client reads."""
    instruction: str
    """The text that the model follows. The client prints it with the rest of the response."""


def find_embodiment_mismatch(embodiment: Embodiment) -> str | None:
    """Return why StreamVLN's client cannot execute the actions of `embodiment`, or None if it can."""
    if (embodiment.step, embodiment.turn) == (CLIENT_STEP_METRES, CLIENT_TURN_DEGREES):
        return None
    return (
        f"StreamVLN's client moves {CLIENT_STEP_METRES:g} m and turns {CLIENT_TURN_DEGREES:g} degrees, "
        f"but the checkpoint was trained on {embodiment.step:g} m and {embodiment.turn:g}. "
        "Use the session API."
    )


def build_streamvln_routes(sessions: SessionManager, server_instruction: str | None) -> APIRouter:
    """Build the route. `server_instruction`, if given, is the only instruction that it accepts."""
    router = APIRouter()
    namespace = uuid.uuid4()

    @router.post("/eval_vln", openapi_extra=_QUERY_SCHEMA)
    async def eval_vln(
        request: Request, image: UploadFile, flags: Annotated[Json[StreamVlnFlags], Form(alias="json")]
    ) -> StreamVlnResponse:
        """Run one turn for the robot with this address and Basic user name. `image` is BGR."""
        arrival_time = time.perf_counter()
        mismatch = find_embodiment_mismatch(sessions.embodiment)
        if mismatch:
            raise HTTPException(409, mismatch)
        url_instruction = parse_url_instruction(request.scope["query_string"].decode(), sessions.limits)
        instruction = resolve_instruction(
            {"--instruction": server_instruction, "the URL": url_instruction, "`json`": flags.instruction}
        )
        # Decode before the reset, so that a rejected frame leaves the robot's session unchanged.
        frame = await sessions.decode_frame(await image.read(), bgr=True)
        robot_identity = parse_credentials(request.headers)[0], request.client and request.client.host
        key = uuid.uuid5(namespace, repr(robot_identity))
        if flags.reset:
            session = await sessions.reset_session(key, instruction)
        else:
            session = sessions.get_session(key, instruction)
        response = await session.take_next_turn(frame, arrival_time)
        return StreamVlnResponse(**dict(response), action=response.actions, instruction=instruction)

    return router
