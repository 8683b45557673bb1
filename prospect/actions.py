"""The four actions of equation 2, and the chunks of actions that the policy predicts in each turn."""

from enum import IntEnum


class Action(IntEnum):
    """A discrete action, with VLN-CE's code."""

    STOP = 0
    FORWARD = 1
    LEFT = 2
    RIGHT = 3


MOVES = (Action.FORWARD, Action.LEFT, Action.RIGHT)
CHUNK_LENGTH = 4

Chunk = tuple[Action, ...]
"""Four actions, or fewer ending in STOP."""


def is_complete(actions: Chunk) -> bool:
    """Return whether `actions` is a finished chunk: it has `CHUNK_LENGTH` actions or contains STOP."""
    return len(actions) == CHUNK_LENGTH or Action.STOP in actions
