"""The reward of success."""

from pipelines.rl.rewards import RolloutResult


def reward(result: RolloutResult) -> float:
    """Return 1 for stopping within the success distance, and otherwise 0."""
    return result.success
