"""Equation 14: the squared error on the next frame's spatial latents."""

from torch import Tensor

from model.batch import Batch
from model.losses import Outputs


def compute_errors(predicted: Tensor, batch: Batch) -> Tensor:
    """Return the mean squared error, [turns], of float32 `predicted`, [turns, tokens, width]."""
    return (predicted - batch.next_spatial).square().mean((1, 2))


def loss(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the scalar weighted sum over turns of the mean squared error."""
    return compute_errors(outputs.predicted["spatial"], batch) @ batch.per_turn
