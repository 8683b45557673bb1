"""The description of an `rl` stage that the driver sends to every rank."""

from dataclasses import dataclass

from model.config import ModelConfig
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.train.spec import OptimizationSpec


@dataclass(frozen=True)
class RlSpec(OptimizationSpec):
    """An `rl` stage with its inputs resolved."""

    TRAINER = "pipelines.rl.trainer:RlTrainer"

    stage: ReinforcementLearning
    tasks: list[EpisodeTask]
    simulator: SimulatorSettings
    teacher_config: ModelConfig | None = None
    """With `latent_loss`, the model with the current location of its pretrained weights."""

    @property
    def max_workers(self) -> int:
        return self.stage.groups
