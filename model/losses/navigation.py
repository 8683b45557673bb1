"""Cross-entropy on the expert's actions, and on the answers to questions."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from model.batch import Batch
from model.losses import Outputs


class _CrossEntropy(torch.autograd.Function):
    """Per-label cross-entropy whose backward pass allocates one logits-sized tensor instead of three.

    That is 1.2 GB each for an answer of 2,000 tokens in Qwen2's vocabulary.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        context.save_for_backward(logits, targets)
        return functional.cross_entropy(logits, targets, reduction="none")

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        logits, targets = context.saved_tensors
        weights = output_gradient[:, None]
        return logits.softmax(1).mul_(weights).scatter_add_(1, targets[:, None], -weights), None


def loss(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the scalar sum of each label's cross-entropy times its weight (L_nav in equation 15)."""
    return _CrossEntropy.apply(outputs.logits, batch.targets) @ batch.label_weights
