"""A policy that ignores the instruction, and steers towards the brightest third of its view."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveInt

from prospect.actions import Action
from prospect.settings import Settings

CHUNKS = (
    (Action.LEFT, Action.FORWARD, Action.FORWARD),
    (Action.FORWARD, Action.FORWARD, Action.FORWARD),
    (Action.RIGHT, Action.FORWARD, Action.FORWARD),
)
"""The actions for the left, the middle and the right third of a frame."""


class BrightestSettings(Settings):
    """A recipe sets these under `policy_settings` of an eval stage."""

    max_turns: PositiveInt = 6
    """Number of turns after which the policy stops."""


@dataclass
class EpisodeState:
    """What the policy remembers of one episode."""

    turn_count: int = 0


class BrightestPolicy:
    """Serves many episodes at once, so it keeps their state in `EpisodeState` objects."""

    settings_class = BrightestSettings

    def __init__(self, settings: BrightestSettings) -> None:
        self._settings = settings

    def start(self, instruction: str) -> EpisodeState:
        """Return the state of a new episode."""
        return EpisodeState()

    def step(self, states: Sequence[EpisodeState], frames: np.ndarray) -> list[Sequence[Action]]:
        """Return the next actions of each episode. `frames` is uint8 RGB, [n, height, width, 3]."""
        return [self._select_actions(state, frame) for state, frame in zip(states, frames, strict=True)]

    def _select_actions(self, state: EpisodeState, frame: np.ndarray) -> Sequence[Action]:
        state.turn_count += 1
        if state.turn_count > self._settings.max_turns:
            return [Action.STOP]
        brightness = [third.mean() for third in np.array_split(frame, 3, axis=1)]
        return CHUNKS[int(np.argmax(brightness))]
