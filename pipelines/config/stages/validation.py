"""The settings of validation during training."""

from typing import Annotated, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from pipelines.config.stages.base import StringList
from pipelines.config.stages.evaluation import EvalProtocolConfig
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, Settings

MAXIMIZED_METRICS = "sr", "spl", "osr", "ndtw", "sdtw"
ROLLOUT_METRICS = *MAXIMIZED_METRICS, "ne"
PROTOCOL_FIELDS = "max_steps", "success_distance", "collisions_fail", "batch"
DEPENDENT_FIELDS = {
    "trajectories": ("max_windows",),
    "episodes": ("max_episodes", "simulators", *PROTOCOL_FIELDS),
}
"""The settings that take effect only with each input."""


class Validation(Settings):
    """The settings of validation during training. It needs `trajectories`, `episodes` or both."""

    every: PositiveInt = 500
    """Number of steps between validations. The last step is always validated."""
    trajectories: Annotated[StringList, EXCLUDE_FROM_FINGERPRINT] = []
    """Held-out trajectories to compute the losses on: stages or their output paths, with cached latents."""
    episodes: Annotated[str | None, EXCLUDE_FROM_FINGERPRINT] = None
    """Episodes to roll out: an entry of `data`, a `generate` stage or the path of its output."""
    metric: str | None = None
    """Metric by which `STAGE/best` is chosen. By default, `spl` with `episodes` and otherwise `loss`.

    It is `sr`, `spl`, `osr`, `ndtw`, `sdtw` or `ne`, or the name of a logged loss, such as `loss_nav`.
    """
    max_windows: PositiveInt | None = None
    """Size of a fixed random sample of the windows of `trajectories`. By default, all are used."""
    max_episodes: PositiveInt | None = None
    """Size of a fixed random sample of `episodes`. By default, all are used."""
    max_steps: PositiveInt = 500
    """Maximum number of actions in an episode, including STOP."""
    success_distance: PositiveFloat = 3.0
    """Distance to the goal, in metres, within which stopping counts as a success."""
    collisions_fail: bool = False
    """Whether an episode with any collision is a failure."""
    simulators: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 1
    """Number of simulator processes per worker."""
    batch: Annotated[PositiveInt, EXCLUDE_FROM_FINGERPRINT] = 16
    """Number of concurrent episodes per simulator."""

    @property
    def selection_metric(self) -> str:
        """`metric`, or its default."""
        return self.metric or ("spl" if self.episodes else "loss")

    def build_protocol(self) -> EvalProtocolConfig:
        """Return the settings with which the episodes are rolled out and scored."""
        return EvalProtocolConfig(**self.model_dump(include=set(PROTOCOL_FIELDS)))

    @model_validator(mode="after")
    def _reject_ineffective_settings(self) -> Self:
        if not self.trajectories and not self.episodes:
            raise ValueError("validation needs `trajectories`, `episodes` or both")
        for source, names in DEPENDENT_FIELDS.items():
            for name in names:
                if not getattr(self, source) and getattr(self, name) != type(self).model_fields[name].default:
                    raise ValueError(f"`validation.{name}` has no effect without `validation.{source}`")
        return self
