"""The FastAPI application: its routes, authentication and uniform error responses."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from pipelines.serve.middleware import AuthMiddleware, build_error_response
from pipelines.serve.routes import build_session_routes
from pipelines.serve.sessions import SessionManager
from pipelines.serve.streamvln_routes import build_streamvln_routes
from prospect.protocol import ErrorResponse, HealthResponse


def build_app(sessions: SessionManager, token: str, instruction: str | None = None) -> FastAPI:
    """Warm up the model of `sessions`, and return an application whose routes require `token`.

    `instruction`, if given, applies to every robot on `/eval_vln`.
    """
    sessions.warm_up()

    @asynccontextmanager
    async def manage_lifespan(_: FastAPI) -> AsyncIterator[None]:
        expiry_task = asyncio.create_task(sessions.run_expiry_loop())
        yield
        expiry_task.cancel()
        await sessions.close_matching(lambda _: True)

    app = FastAPI(
        title="PROSPECT",
        version="1",
        lifespan=manage_lifespan,
        docs_url=None,  # Both pages load scripts from the internet.
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={
            HTTPException: _handle_http_error,
            RequestValidationError: _handle_validation_error,
            Exception: _handle_unexpected_error,
        },
    )
    app.state.limits = sessions.limits
    app.add_middleware(AuthMiddleware, token, sessions.limits)
    for router in build_session_routes(sessions), build_streamvln_routes(sessions, instruction):
        app.include_router(router, responses={"4XX": {"model": ErrorResponse}})

    @app.get("/health", openapi_extra={"security": []})
    async def get_health() -> HealthResponse:
        """Report readiness. The server responds only after the model has warmed up."""
        return HealthResponse(ready=True, sessions=sessions.active_count)

    openapi_schema: dict[str, Any] = app.openapi()  # FastAPI caches it, so these additions are served.
    schemes = {name: {"type": "http", "scheme": name} for name in ("bearer", "basic")}
    openapi_schema["components"]["securitySchemes"] = schemes
    openapi_schema["security"] = [{name: []} for name in schemes]
    return app


async def _handle_http_error(_: Request, error: HTTPException) -> Response:
    return build_error_response(error.status_code, error.detail, error.headers)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    problems = (
        f"{'.'.join(map(str, problem['loc'])):.80}: {problem['msg']}" for problem in error.errors()[:3]
    )
    return build_error_response(422, "; ".join(problems))


async def _handle_unexpected_error(_: Request, _error: Exception) -> Response:
    return build_error_response(500, "The server failed. Its log has the cause.")
