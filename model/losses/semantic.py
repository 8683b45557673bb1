"""Equation 13: the cosine distance to the next frame's SigLIP latents."""

from torch import Tensor
from torch.nn import functional

from model.batch import Batch
from model.losses import Outputs


def compute_errors(predicted: Tensor, batch: Batch) -> Tensor:
    """Return the mean cosine distance per token, [turns], of float32 `predicted`, [turns, tokens, width]."""
    distance = 1 - functional.cosine_similarity(predicted, batch.next_semantic.float(), -1)
    return distance.mean(1)


def loss(outputs: Outputs, batch: Batch) -> Tensor:
    """Return the scalar weighted sum over turns of the mean cosine distance per token."""
    return compute_errors(outputs.predicted["semantic"], batch) @ batch.per_turn
