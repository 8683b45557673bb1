"""Batching parameters. `prospect plan` imports this module, so it must not import transformers."""

from model.activations import ActivationEstimator
from model.card import Card
from model.cost import CostModel
from model.packing import Packer
from pipelines.config.stages.train import Optimization

PREFETCH_STEP_COUNT = 2
"""The number of steps that the data loader prepares in advance."""
MAX_BUCKET_ELEMENTS = 2 * 10**8
"""The maximum number of gradient or weight elements in one collective."""


def build_packer(card: Card, stage: Optimization) -> Packer:
    """Return the packer that arranges the samples of `stage` into micro-batches for the model of `card`."""
    cost = CostModel(card.model, card.embodiment.camera)
    estimator = ActivationEstimator(cost, stage.activation_checkpointing, not stage.vision_learning_rate)
    return Packer(estimator, stage.row_tokens, stage.rows)
