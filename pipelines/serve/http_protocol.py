"""uvicorn's HTTP protocol, with timeouts for the parts of a request that no route reads."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEADER_SECONDS = 10.0


class TimeoutProtocol(H11Protocol):
    """Aborts a connection whose headers, or whose body after an early response, do not arrive in time.

    uvicorn times out only a silent connection between requests, and any received byte cancels that timer.
    A body has `upload_seconds`. Headers have the smaller of that and `MAX_HEADER_SECONDS`.
    """

    def __init__(self, *args: Any, upload_seconds: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._body_seconds = upload_seconds
        self._header_seconds = min(upload_seconds, MAX_HEADER_SECONDS)
        self._timer: asyncio.TimerHandle | None = None
        self._timed_state: tuple[object, object] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.conn.their_state is not h11.IDLE:  # Otherwise the keep-alive timeout applies.
            self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def _update_timer(self) -> None:
        """Restart the timer only when the connection's state changes, so that slow bytes cannot extend it."""
        state = self.conn.their_state, self.conn.our_state
        if state == self._timed_state:
            return
        self._cancel_timer()
        timeouts = {(h11.IDLE, h11.IDLE): self._header_seconds, (h11.SEND_BODY, h11.DONE): self._body_seconds}
        if state in timeouts:
            self._timer = self.loop.call_later(timeouts[state], self.transport.abort)
            self._timed_state = state

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._timed_state = None
