"""The reward of ending near the goal."""

from typing import Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from pipelines.rl.rewards import RolloutResult
from prospect.settings import Settings


class DistanceSettings(Settings):
    """The range to which the final distance is clipped."""

    min_distance: NonNegativeFloat = 0.0
    """Distance in metres below which ending closer earns nothing."""
    max_distance: PositiveFloat = 10.0
    """Distance in metres above which ending further away costs nothing."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_distance >= self.max_distance:
            raise ValueError("min_distance must be less than max_distance")
        return self


class DistanceReward:
    """The negative of the final geodesic distance to the goal in metres, clipped."""

    settings_class = DistanceSettings

    def __init__(self, settings: DistanceSettings) -> None:
        self._settings = settings

    def __call__(self, result: RolloutResult) -> float:
        return -min(max(result.final_distance, self._settings.min_distance), self._settings.max_distance)


reward = DistanceReward
