"""The settings of the stages that evaluate and report."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationInfo,
    field_validator,
    model_validator,
)

from pipelines.config.stages.base import Input, Inputs, Stage, StringList
from pipelines.config.stages.policies import parse_policy_settings, validate_policy_name
from pipelines.config.stages.rollout import Rollout
from prospect.plugins import PluginSettings
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, FINGERPRINT_IF_NON_DEFAULT

Lighting = Literal["day", "dusk", "night"]
PolicyName = Annotated[str, AfterValidator(validate_policy_name)]
SECTIONS = "comparison", "lighting", "failures", "horizon", "language", "scene", "training", "dagger"
"""The default sections of a report, after the results. The optional `episodes` lists every episode."""
DEFAULT_VIDEO_COUNT = 24


def _parse_single_policy_settings(names: list[str], values: Any) -> Any:
    """Return the settings of the only policy in `names`. Several policies must all accept their defaults."""
    if len(names) == 1:
        return parse_policy_settings(names[0], values)
    if values:
        raise ValueError(f"these settings need exactly one policy, but the stage has {len(names)}")
    for name in names:
        parse_policy_settings(name, None)
    return None


class EvalProtocolConfig(Rollout):
    """The settings that determine how an evaluation runs and scores an episode."""

    success_distance: PositiveFloat = 3.0
    """Distance to the goal, in metres, within which stopping counts as a success."""
    collisions_fail: bool = False
    """Whether an episode with any collision is a failure, as in the paper's robot experiments."""
    control: Literal["shuffled", "blind"] | None = None
    """Control condition: `shuffled` gives the policy other episodes' instructions, `blind` blank frames."""


class Evaluate(EvalProtocolConfig):
    """Evaluates one checkpoint or policy on one set of episodes."""

    kind: Literal["eval"]
    episodes: Input
    """Episodes to evaluate on: an entry of `data`, a `generate` stage or the path of its output."""
    checkpoint: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Checkpoint to evaluate: the name of a stage that writes one, or a path."""
    policy: Annotated[PolicyName | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Policy to evaluate in place of a checkpoint: `expert`, `random`, `forward`, an entry point,
    `module:Class` or a server's URL."""
    policy_settings: PluginSettings = None
    """Settings of `policy`, if it has any."""
    lighting: Lighting = "day"
    """Lighting condition. `dusk` and `night` darken the frames and add noise from the recipe's `seed`."""

    @field_validator("policy_settings")
    @classmethod
    def _parse_settings(cls, values: Any, info: ValidationInfo) -> Any:
        if "policy" not in info.data:  # It is invalid, and has its own error.
            return None
        return _parse_single_policy_settings([info.data["policy"]] if info.data["policy"] else [], values)

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        if (self.checkpoint is None) == (self.policy is None):
            raise ValueError("exactly one of `checkpoint` and `policy` must be set")
        return self


class EvaluateMany(EvalProtocolConfig):
    """Evaluates each checkpoint and policy on each set of episodes, under each lighting condition."""

    kind: Literal["evals"]
    episodes: Inputs
    """Episode sets to evaluate on: entries of `data`, `generate` stages or their output paths."""
    checkpoints: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Checkpoints to evaluate: names of stages that write one, or paths."""
    policies: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Policies to evaluate, each as the `policy` of an `eval` stage."""
    policy_settings: PluginSettings = None
    """Settings of the policy. They require that `policies` has exactly one."""
    exports: bool = True
    """Whether to also evaluate the intermediate checkpoints that `export_every` saved in training."""
    lighting: Annotated[list[Lighting], Field(min_length=1)] = ["day"]
    """Lighting conditions to evaluate under. `dusk` and `night` darken the frames and add noise."""

    @field_validator("policies")
    @classmethod
    def _validate_policies(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(map(validate_policy_name, names)))

    @field_validator("policy_settings")
    @classmethod
    def _parse_settings(cls, values: Any, info: ValidationInfo) -> Any:
        if "policies" not in info.data:  # It is invalid, and has its own error.
            return None
        return _parse_single_policy_settings(info.data["policies"], values)

    @model_validator(mode="after")
    def _check_agents(self) -> Self:
        if not self.checkpoints and not self.policies:
            raise ValueError("at least one of `checkpoints` and `policies` must be set")
        return self


class Report(Stage):
    """Writes result tables, and a web page for inspecting episodes."""

    kind: Literal["report"]
    results: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Results to report: stage names, or paths of results from this or another codebase.

    By default, every earlier evaluation.
    """
    videos: NonNegativeInt = DEFAULT_VIDEO_COUNT
    """Number of episodes to render as videos, sampled across all results and episode outcomes."""
    video_episodes: list[int | str] = []
    """Ids of episodes that are always rendered as videos."""
    success_distance: Annotated[PositiveFloat | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Rescores every result at this distance to the goal, in metres. By default, each keeps its own."""
