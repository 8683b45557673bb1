"""The rewards, one in each module, as its attribute `reward`.

A reward is a function from a `RolloutResult` to a number, or a class whose instances are such functions. A
class that has a `settings_class` is built with an instance of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from navigation.episodes import Episode
from navigation.geometry import Point
from navigation.metrics import Metrics, compute_episode_metrics
from prospect.actions import Action


@dataclass(frozen=True)
class RolloutResult:
    """A rollout that has ended."""

    episode: Episode
    actions: Sequence[Action]
    positions: Sequence[Point]
    """The start, then the position after each action."""
    reference: Sequence[Point]
    """The ground-truth path for nDTW. It is empty if the episodes have none."""
    initial_distance: float
    """The geodesic distance from the start to the goal, in metres. It is infinite without a path."""
    final_distance: float
    """That distance from the last position."""
    is_stopped: bool
    """Whether the policy chose STOP within the step limit."""
    success_distance: float

    @property
    def success(self) -> float:
        """1 if the policy stopped within `success_distance` of the goal, and otherwise 0."""
        return self._compute_metrics()["sr"]

    @property
    def spl(self) -> float:
        """Success weighted by path length."""
        return self._compute_metrics()["spl"]

    def _compute_metrics(self) -> Metrics:
        distances = self.initial_distance, self.final_distance
        return compute_episode_metrics(self.positions, distances, self.is_stopped, (), self.success_distance)
