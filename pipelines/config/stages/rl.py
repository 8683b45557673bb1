"""The settings of the `rl` stage."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pipelines.config.stages.base import Fraction, Input, Inputs
from pipelines.config.stages.train import Optimization
from prospect.plugins import PluginKind, WeightedTerm
from prospect.settings import EXCLUDE_FROM_FINGERPRINT

REWARDS = PluginKind("reward", "pipelines.rl.rewards", "prospect.rewards", "reward")


class RewardConfig(WeightedTerm):
    """One term of the reward. A number is shorthand for a term that has only a `weight`."""

    weight: float
    """Weight of the term in the total reward. Zero removes it."""
    plugin: str | None = None
    """Name or import path (`module:name`) of the reward's plugin. By default, the term's name."""
    settings: dict[str, JsonValue] = {}
    """Values for the settings class of the reward."""


def _validate_rewards(rewards: dict[str, RewardConfig]) -> dict[str, RewardConfig]:
    """Load each plugin, which also registers it for `submit`."""
    for name, reward in rewards.items():
        REWARDS.parse_settings(reward.plugin or name, reward.settings)
    if not any(reward.weight for reward in rewards.values()):
        raise ValueError("at least one reward needs a weight other than 0")
    return rewards


class ReinforcementLearning(Optimization):
    """Improves a checkpoint on its own sampled rollouts, by group-relative policy optimisation."""

    kind: Literal["rl"]
    episodes: Inputs
    """Episodes to roll out: entries of `data`, `generate` stages or the paths of their outputs."""
    checkpoint: Input
    """Checkpoint to start from: a stage, `STAGE/best`, a path, or a hub or registry reference."""
    steps: PositiveInt = 100
    """Number of updates. Each rolls out new groups with the current weights, and then trains on them."""
    groups: PositiveInt = 32
    """Number of groups that an update trains on. A group is the rollouts of one episode."""
    group_size: int = Field(8, ge=2)
    """Number of rollouts in a group."""
    oversampling: float = Field(4.0, ge=1)
    """Limit on the groups that an update rolls out, as a multiple of `groups`.

    Within it, a group whose rewards are all equal is replaced.
    """
    max_skipped_steps: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 10
    """Number of consecutive updates without a group of unequal rewards after which the stage fails."""
    episodes_per_scene: PositiveInt = 4
    """Number of episodes that are drawn from a scene at a time. A higher number loads fewer scenes."""
    max_steps: PositiveInt = 200
    """Maximum number of actions in a rollout, including STOP."""
    success_distance: PositiveFloat = 3.0
    """Distance to the goal, in metres, within which stopping counts as a success."""
    rewards: Annotated[dict[str, RewardConfig], AfterValidator(_validate_rewards)] = {
        "success": RewardConfig(weight=1)
    }
    """Reward terms by name: a weight, or a mapping with `weight`, `plugin` and `settings`.

    `success`, `spl`, `ndtw` and `distance` are built in. Setting any term replaces the default.
    """
    standardize_advantages: bool = True
    """Whether to divide a group's advantages by the standard deviation of its rewards."""
    temperature: PositiveFloat = 1.0
    """Divisor of the action logits, in sampling and in the loss."""
    minibatches: PositiveInt = 2
    """Number of optimizer steps into which an update's groups are split."""
    passes: PositiveInt = 1
    """Number of passes over an update's groups."""
    clip_low: float = Field(0.2, gt=0, lt=1)
    """A chunk with a negative advantage has no gradient once its probability ratio is below 1 - this."""
    clip_high: PositiveFloat = 0.28
    """A chunk with a positive advantage has no gradient once its probability ratio is above 1 + this."""
    max_ratio: float = Field(10.0, gt=1)
    """Probability ratio above which no chunk has a gradient (the dual clip)."""
    entropy_weight: NonNegativeFloat = 0.0
    """Weight of the bonus for the exact entropy of each turn's distribution over chunks."""
    kl_weight: NonNegativeFloat = 0.0
    """Weight of the exact KL divergence from `checkpoint`. Above 0, each worker holds a frozen copy of it."""
    latent_loss: bool = False
    """Whether to keep the latent prediction loss on, with the weights of `model.prediction`."""
    learning_rate: PositiveFloat = 1e-6
    """Peak learning rate of all trainable modules except the vision encoder."""
    vision_learning_rate: NonNegativeFloat = 0.0
    """Peak learning rate of the vision encoder. Zero freezes the encoder."""
    decay_to: Fraction = 1.0
    """Final learning rate of the cosine schedule, as a fraction of the peak."""
    simulators: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 2
    """Number of simulator processes per worker."""
    batch: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 64
    """Number of concurrent rollouts per worker. A worker always runs at least one whole group."""

    @property
    def needs_all_prefixes(self) -> bool:
        """Whether the loss reads the probabilities of chunks that were not sampled."""
        return bool(self.entropy_weight or self.kl_weight)

    @model_validator(mode="after")
    def _reject_ineffective_settings(self) -> Self:
        if self.minibatches > self.groups:
            raise ValueError(f"minibatches={self.minibatches} exceeds groups={self.groups}")
        if self.validation and self.validation.trajectories:
            raise ValueError(
                "an `rl` stage validates on `validation.episodes`, not `validation.trajectories`"
            )
        return self
