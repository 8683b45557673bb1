"""The reward of following the ground-truth path."""

from navigation.metrics import compute_ndtw
from pipelines.rl.rewards import RolloutResult


def reward(result: RolloutResult) -> float:
    """Return the nDTW, from 0 to 1, whether or not the rollout succeeded."""
    return compute_ndtw(result.positions, result.reference, result.success_distance)
