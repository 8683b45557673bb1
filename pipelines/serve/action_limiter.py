"""Detects the end of a session: the model's STOP, the step limit, or too much turning in place."""

from prospect.actions import Action, Chunk
from prospect.protocol import EndReason, Limits

END_REASON_MESSAGES: dict[EndReason, str] = {
    "stopped": "The model chose to stop.",
    "spinning": "The robot would have turned over {max_spin:g} degrees without a step forward (--max-spin).",
    "step_limit": "The robot has taken {max_steps} actions without arriving (--max-steps).",
    "fault": "The model failed. The server's log has the cause.",
    "closed": "The session was closed.",
}


class ActionLimiter:
    """Counts one session's actions against `limits`. `turn_degrees` is the angle of one turn action."""

    def __init__(self, limits: Limits, turn_degrees: float) -> None:
        self._limits = limits
        self._turn_degrees = turn_degrees
        self._step_count = 0
        self._consecutive_turn_count = 0

    def limit_chunk(self, chunk: Chunk) -> tuple[Chunk, EndReason | None]:
        """Return `chunk` with STOP in place of the first action that exceeds a limit, and why it ends."""
        for index, action in enumerate(chunk):
            end_reason = self._count_action(action)
            if end_reason:
                return (*chunk[:index], Action.STOP), end_reason
        return chunk, None

    def _count_action(self, action: Action) -> EndReason | None:
        self._step_count += 1
        if self._step_count > self._limits.max_steps:
            return "step_limit"
        if action == Action.STOP:
            return "stopped"
        self._consecutive_turn_count = 0 if action == Action.FORWARD else self._consecutive_turn_count + 1
        return (
            "spinning" if self._consecutive_turn_count * self._turn_degrees > self._limits.max_spin else None
        )
