"""Loads a stage's reward plugins, and turns a group's rewards into advantages."""

import math
import numbers
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from pipelines.config.stages.rl import REWARDS, RewardConfig
from pipelines.rl.rewards import RolloutResult
from prospect.errors import InputError

REWARD_TOLERANCE = 1e-6
"""Rewards that differ by no more than this are equal. Standardising would amplify their rounding errors."""


@dataclass(frozen=True)
class RewardTerm:
    """A reward with the name and the weight that a stage gives it."""

    name: str
    weight: float
    function: Callable[[RolloutResult], float]

    def compute_value(self, result: RolloutResult) -> float:
        """Return the unweighted reward of `result`. Raises `InputError` unless it is a finite number."""
        value = self.function(result)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(
                f"The reward {self.name!r} returned {value!r} for episode {result.episode.id}. "
                "It must return a finite number."
            )
        return float(value)


def load_reward_terms(rewards: Mapping[str, RewardConfig]) -> list[RewardTerm]:
    """Return the terms of `rewards` whose weight is not 0. Raises `InputError` for an invalid plugin."""
    terms = []
    for name, config in rewards.items():
        if not config.weight:
            continue
        plugin_name = config.plugin or name
        function = REWARDS.load(plugin_name)
        settings = REWARDS.parse_settings(plugin_name, config.settings)
        is_class = isinstance(function, type)
        if is_class:
            function = function() if settings is None else function(settings)
        if not callable(function) or (settings is not None and not is_class):
            raise InputError(
                f"The reward {plugin_name} must be a function reward(result) without settings, or a class "
                "that defines __call__(self, result)."
            )
        terms.append(RewardTerm(name, config.weight, function))
    return terms


def compute_advantages(rewards: Sequence[float], standardize: bool) -> list[float] | None:
    """Return each of a group's `rewards` relative to their mean, or None if they are all equal."""
    if max(rewards) - min(rewards) <= REWARD_TOLERANCE:
        return None
    mean = statistics.fmean(rewards)
    scale = statistics.pstdev(rewards) if standardize else 1
    return [(reward - mean) / scale for reward in rewards]
