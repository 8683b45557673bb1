"""The names under which losses are logged. The driver imports this module, so it must not import torch."""

from collections.abc import Iterable

LATENT_SUBSCRIPTS = {"semantic": "2d", "spatial": "3d"}
LOSS_SUBSCRIPTS = {"navigation": "nav", **LATENT_SUBSCRIPTS}
"""The paper's subscript for each term of the loss."""


def list_loss_metrics(loss_terms: Iterable[str]) -> list[str]:
    """Return the metric name of the total loss, followed by that of each of `loss_terms`."""
    return ["loss", *(f"loss_{LOSS_SUBSCRIPTS.get(term, term)}" for term in loss_terms)]
