"""The reward of success weighted by path length."""

from pipelines.rl.rewards import RolloutResult


def reward(result: RolloutResult) -> float:
    """Return the SPL, from 0 to 1."""
    return result.spl
