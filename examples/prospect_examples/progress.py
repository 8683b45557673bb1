"""An auxiliary loss: at each turn, predict which fraction of the distance to the goal has been covered."""

import numpy as np
from pydantic import PositiveInt
from torch import Tensor, nn

from model.batch import Batch, Labels
from model.config import ModelConfig
from model.losses import Loss, Outputs
from model.trajectory import Trajectory
from prospect.settings import Settings


class ProgressSettings(Settings):
    """A recipe sets these under `losses.progress.settings` of a train stage."""

    hidden_size: PositiveInt = 64
    """Width of the head's hidden layer."""


class ProgressLoss(Loss):
    """The mean squared error of a small head on each turn's hidden state."""

    settings_class = ProgressSettings
    settings: ProgressSettings

    def build_head(self, config: ModelConfig) -> nn.Module:
        """Return a module from [turns, language width] to [turns, 1]."""
        width = config.backbone.language.hidden_size
        hidden_size = self.settings.hidden_size
        return nn.Sequential(nn.Linear(width, hidden_size), nn.GELU(), nn.Linear(hidden_size, 1))

    def compute_labels(self, trajectory: Trajectory) -> np.ndarray:
        """Return the progress at each turn, [turns]. The last frame starts no turn."""
        return trajectory.progress[:-1]

    def compute_term(self, outputs: Outputs, batch: Batch, head_output: Tensor, labels: Labels) -> Tensor:
        """Return this micro-batch's contribution to the mean over the global batch."""
        return (head_output[:, 0] - labels.values).square() @ labels.weights
