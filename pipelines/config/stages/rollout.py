"""Settings of the stages that record rollouts."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PositiveInt,
    Strict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from navigation.expert import ExpertSettings
from pipelines.config.stages.base import Fraction, Input, Inputs, Stage
from prospect.settings import EXCLUDE_FROM_FINGERPRINT


class Rollout(Stage):
    """The settings of every stage that runs episodes in a simulator."""

    max_steps: PositiveInt = 500
    """Maximum number of actions in an episode, including STOP."""
    simulators: Annotated[PositiveInt | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Number of simulator processes per worker. By default, four with a GPU and one without."""
    batch: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 32
    """Number of concurrent episodes: per worker with a GPU, and per simulator without one."""


class Demonstrations(Rollout):
    """Records the expert's trajectories."""

    kind: Literal["demonstrations"]
    episodes: Inputs
    """Episodes to roll out: entries of `data`, `generate` stages or their output paths."""
    expert: ExpertSettings = ExpertSettings()
    """Settings of the expert that provides the action labels."""
    frames: Literal["jpeg", "png"] = "jpeg"
    """Image format of the stored frames. `png` is lossless."""


class Dagger(Demonstrations):
    """Rolls out a policy, and labels each turn with the expert's actions."""

    kind: Literal["dagger"]  # type: ignore[assignment]
    checkpoint: Input
    """Checkpoint of the policy to roll out: the name of a stage that writes one, or a path."""
    rounds: Annotated[int, Field(ge=1, le=100), EXCLUDE_FROM_FINGERPRINT] = 1
    """Number of rounds of this stage, its `cache` stage and the first `train` stage that trains on it.

    Each round starts from the previous round's checkpoint, and trains on all trajectories so far.
    """
    expert_share: Fraction | Annotated[list[Annotated[Fraction, Strict()]], Field(min_length=1)] = 0.0
    """Probability that the expert acts instead of the policy in an episode's first turn.

    A list gives one value for each round, and its last value applies to any further rounds.
    """
    expert_share_growth: Fraction = 0.0
    """Increase per turn in the probability that the expert acts instead of the policy."""
    budget: PositiveInt | None = None
    """Number of training windows to collect in each round, which ends with the episode that reaches it."""

    @field_validator("expert_share", mode="wrap")
    @classmethod
    def _check_expert_share(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """pydantic would report one error for each member of the union."""
        try:
            return validate(value)
        except ValidationError:
            raise ValueError("must be a number from 0 to 1, or a list of such numbers by round") from None

    def get_expert_share(self, round_number: int = 1) -> float:
        """Return the `expert_share` of round `round_number`, which counts from 1."""
        if isinstance(self.expert_share, list):
            return self.expert_share[:round_number][-1]
        return self.expert_share
