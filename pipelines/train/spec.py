"""The description of a training run that the driver sends to every rank, and the errors that end one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import ClassVar

from model.card import Card
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.train import Optimization, Train
from pipelines.config.stages.validation import Validation
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.train.snapshots import Snapshot
from prospect.errors import ProspectError


class NonFiniteLossError(ProspectError):
    """The loss or a weight is not finite. Training is deterministic, so a restart would fail again."""


class PreemptedError(ProspectError):
    """The workers received a stop request, SIGTERM or a pre-emption notice, and have saved a snapshot."""


@dataclass(frozen=True)
class ValidationSpec:
    """A stage's `validation` with its inputs resolved."""

    settings: Validation
    trajectories: list[Path]
    tasks: list[EpisodeTask]
    simulator: SimulatorSettings


@dataclass(frozen=True)
class OptimizationSpec(ABC):
    """What the workers of every stage that trains need, with its inputs resolved to paths."""

    TRAINER: ClassVar[str]
    """The import path of the stage's subclass of `BaseTrainer`, which only workers import."""

    stage: Optimization
    card: Card
    seed: int
    steps: int
    """The total number of updates."""
    _: KW_ONLY
    start: Path | None
    """The checkpoint to start from, or None for the model's initial weights."""
    output_directory: Path
    start_state: Snapshot | None = None
    """The optimizer state of `start`, if the stage resumes it."""
    validation: ValidationSpec | None = None
    max_optimizer_bytes: float = 0
    """The size up to which the output keeps the final optimizer state."""

    @property
    @abstractmethod
    def max_workers(self) -> int:
        """The number of ranks above which some would have no work."""

    @property
    def previous_steps(self) -> int:
        """The number of updates that the optimizer has run before this stage."""
        return self.start_state.step if self.start_state else 0

    def get_lr_multiplier(self, step: int) -> float:
        """Return the fraction of the peak learning rates at `step`, from 0: warm-up, then cosine decay."""
        warmup_steps = math.ceil(self.stage.warmup * self.steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        cosine_factor = (1 + math.cos(math.pi * (step - warmup_steps) / (self.steps - warmup_steps))) / 2
        return self.stage.decay_to + (1 - self.stage.decay_to) * cosine_factor


@dataclass(frozen=True)
class TrainingSpec(OptimizationSpec):
    """A `train` stage with its inputs resolved to paths."""

    TRAINER = "pipelines.train.trainer:Trainer"

    stage: Train
    trajectories: list[Path]
    questions: list[Path]
    latents: Path
    """The run's teacher cache directory for this model's teachers."""
    shared_latents: Sequence[Path] = ()
    """Additional teacher cache directories, which are read-only."""
    first_sample: int = 0
    """The position in the training order of the first sample. A resumed training continues the order."""

    @property
    def max_workers(self) -> int:
        return self.stage.windows


@dataclass(frozen=True)
class TrainingAttempt:
    """One worker group's run of `spec`. Each restart is a new attempt."""

    spec: OptimizationSpec
    snapshot: Snapshot | None
    """The snapshot to resume from."""
    name: str
    """A unique suffix for snapshot directories, so that two attempts never write to the same one."""
    use_gpu: bool


def count_steps(stage: Train, window_count: int) -> int:
    """Return the number of updates of `stage` on a dataset with `window_count` navigation windows."""
    sample_count = stage.epochs * window_count / (1 - stage.question_share * bool(stage.questions))
    return stage.steps or math.ceil(sample_count / stage.windows)
