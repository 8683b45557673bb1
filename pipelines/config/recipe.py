"""A recipe: a validated description of a run's model, data and stages."""

from typing import Annotated, Self

from pydantic import Field, StringConstraints, field_validator, model_validator

from infra.cluster.resources import Resources
from model.config import ModelConfig
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.base import StringList
from pipelines.config.stages.cache import Cache
from pipelines.config.stages.evaluation import EvalProtocolConfig, Evaluate, EvaluateMany, Report
from pipelines.config.stages.generate import Generate
from pipelines.config.stages.importing import Import
from pipelines.config.stages.questions import Questions
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.config.stages.rollout import Dagger, Demonstrations
from pipelines.config.stages.train import Export, Train
from prospect.embodiment import Embodiment
from prospect.settings import Settings

Name = Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")]
AnyStage = Annotated[
    Generate
    | Import
    | Questions
    | Demonstrations
    | Dagger
    | Cache
    | Train
    | ReinforcementLearning
    | Export
    | Evaluate
    | EvaluateMany
    | Report,
    Field(discriminator="kind"),
]


class EpisodeFiles(Settings):
    """The files of an episode dataset. Relative paths are resolved against `data_root`."""

    episodes: str
    """Path of a VLN-CE episode file."""
    scenes: str
    """Directory that the episodes' scene ids are relative to."""
    gt: str | None = None
    """Path of the ground-truth file for nDTW. By default, the `_gt` file next to `episodes`, if any."""
    languages: StringList = []
    """Instruction languages to load; empty loads all. `en` also matches `en-US` and `en-IN`."""
    strip_instructions: bool = True
    """Whether to strip whitespace around each instruction. StreamVLN's evaluation does not."""


class Recipe(Settings):
    """The complete configuration of a run."""

    seed: int = 0
    """Random seed for house generation, DAgger's choices, the training order and augmentation."""
    model: ModelConfig | None = None
    """Model architecture and initial weights. A stage that has a `checkpoint` uses the checkpoint's model."""
    embodiment: Embodiment = Embodiment()
    """The robot's camera, body and action sizes."""
    simulator: SimulatorSettings = SimulatorSettings()
    """The simulator backend and how it is started."""
    resources: Resources = Resources()
    """Default number and size of each stage's workers."""
    cache: str | None = None
    """Directory of the teacher cache. By default, `latents` under the run's root."""
    shared_caches: StringList = []
    """Additional read-only teacher caches. Only latents that they lack are written to `cache`."""
    data_root: str = "."
    """Base directory for relative paths of episodes, scenes, imported trajectories and questions."""
    data: dict[Name, EpisodeFiles] = {}
    """Episode datasets, by the name that stages use for them."""
    variants: dict[Name, StringList] = {}
    """Variants by name, each a list of `KEY=VALUE` overrides and names of other variants.

    An entry with the name of a packaged variant extends that variant.
    """
    stages: dict[Name, AnyStage] = Field(min_length=1)
    """Stages by name. They run in the order listed."""

    @field_validator("stages")
    @classmethod
    def _drop_empty_reports(cls, stages: dict[str, AnyStage]) -> dict[str, AnyStage]:
        """Drop reports that have no input, so that removing a recipe's evaluations needs no other change."""
        if any(isinstance(stage, EvalProtocolConfig) for stage in stages.values()):
            return stages
        remaining_stages = {
            name: stage for name, stage in stages.items() if not isinstance(stage, Report) or stage.results
        }
        return remaining_stages or stages

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        duplicate_names = self.data.keys() & self.stages.keys()
        if duplicate_names:
            raise ValueError(f"{min(duplicate_names)!r} names both data and a stage")
        return self

    @model_validator(mode="after")
    def _check_simulator_python(self) -> Self:
        """Whatever the backend, a report renders a result of Habitat with `simulator.python`."""
        has_external_results = any(
            isinstance(stage, Report) and set(stage.results).difference(self.stages)
            for stage in self.stages.values()
        )
        if self.simulator.backend == "builtin" and self.simulator.python and not has_external_results:
            raise ValueError(
                "simulator.python has no effect with simulator.backend=builtin. "
                "Remove it, or set simulator.backend=habitat."
            )
        return self
