"""Each latent predictor's error, beside that of predicting that the next frame equals the current one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from model.batch import Batch
from model.losses import semantic, spatial


def _copy_semantic(batch: Batch) -> Tensor:
    """Within a window, a turn's frame is the previous turn's target."""
    return batch.next_semantic.roll(1, 0).index_copy_(0, batch.first_turns, batch.first_semantic)


def _copy_spatial(batch: Batch) -> Tensor:
    return batch.spatial.index_select(0, batch.turn_frames)


_MODALITIES = {
    "semantic": (semantic.compute_errors, _copy_semantic),
    "spatial": (spatial.compute_errors, _copy_spatial),
}


@torch.no_grad()
def measure_latent_errors(predicted: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """Return three weighted sums for each of `predicted`: its error, the error of copying, and the weights.

    A trajectory's first turn is excluded, because the teacher cache has no F^2D of its frame.
    """
    weights = batch.per_turn * (batch.turn_indices > 0)
    sums = {}
    for name, latents in predicted.items():
        compute_errors, copy_latents = _MODALITIES[name]
        prediction_error = compute_errors(latents, batch) @ weights
        copy_error = compute_errors(copy_latents(batch).float(), batch) @ weights
        sums[name] = torch.stack([prediction_error, copy_error, weights.sum()])
    return sums
