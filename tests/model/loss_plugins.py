"""Losses that tests load by import path."""

import numpy as np
from torch import nn

from model.losses import Loss
from prospect.settings import Settings


class ProgressSettings(Settings):
    hidden_size: int = 4


class ProgressLoss(Loss):
    """It ignores its head in a batch without labels, which would desynchronize unguarded ZeRO ranks."""

    settings_class = ProgressSettings

    def build_head(self, config):
        hidden_size = self.settings.hidden_size
        width = config.backbone.language.hidden_size
        return nn.Sequential(nn.Linear(width, hidden_size), nn.Tanh(), nn.Linear(hidden_size, 1))

    def compute_labels(self, trajectory):
        return trajectory.progress[:-1]

    def compute_term(self, outputs, batch, head_output, labels):
        if not labels.weights.any():
            return labels.weights.sum()
        return (head_output[:, 0] - labels.values).square() @ labels.weights


class DisplacementLoss(Loss):
    """The mean length of a turn's displacement. It has vector labels and no head."""

    label_shape = (3,)

    def compute_labels(self, trajectory):
        return np.diff(trajectory.poses[:, :3], axis=0)

    def compute_term(self, outputs, batch, head_output, labels):
        return labels.values.norm(dim=1) @ labels.weights


class FrameLabelLoss(ProgressLoss):
    def compute_labels(self, trajectory):
        return trajectory.progress


class BatchNormLoss(ProgressLoss):
    def build_head(self, config):
        return nn.BatchNorm1d(config.backbone.language.hidden_size)


def compute_logit_norm(outputs, batch):
    return outputs.logits.square().sum() * batch.per_label


def configure_loss(plugin_name, weight=1.0, **settings):
    """Return an entry of a stage's `losses` for `plugin_name` of this module."""
    return {"weight": weight, "plugin": f"{__name__}:{plugin_name}", "settings": settings}
