"""Equation 4: the policy with its predictive branch, and the weighted loss of equation 15."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.batch import Batch
from model.config import ModelConfig
from model.cuda_graphs import compile_layers
from model.latent_errors import measure_latent_errors
from model.loss_terms import LossTerm, load_loss_terms
from model.losses import Outputs
from model.modules.policy import Policy, find_placeholder_indices
from model.modules.predictors import Predictors
from model.tokens.prompt_builder import PlaceholderToken

PREDICTOR_NAMES = {PlaceholderToken.QUERY_2D: "semantic", PlaceholderToken.QUERY_3D: "spatial"}


class Losses(NamedTuple):
    """The result of a training forward pass. `total` is the scalar loss of equation 15."""

    total: Tensor
    terms: dict[str, Tensor]
    """The unweighted scalar terms, by name."""
    logits: Tensor
    """The logits that predict each label, [labels, vocabulary]."""
    latent_errors: dict[str, Tensor]
    """The result of `measure_latent_errors`, which has no gradient."""


class TrainingModel(nn.Module):
    """The trainable modules and the loss. `terms` default to those of `config`, and get fresh heads."""

    def __init__(
        self,
        config: ModelConfig,
        policy: Policy,
        predictors: Predictors,
        terms: Mapping[str, LossTerm] | None = None,
    ) -> None:
        super().__init__()
        self.policy = policy
        self.predictors = predictors
        self._queries_per_turn = config.prediction.queries
        self.terms = terms or load_loss_terms(config, {})
        self.heads = nn.ModuleDict()
        for term in self.terms.values():
            head = term.build_head(config)
            if head is not None:
                self.heads[term.head_name] = head

    def get_head_layout(self) -> dict[str, Tensor]:
        """Return a meta tensor for each parameter of the heads, by name, also after ZeRO-3 shards them."""
        return {
            name: torch.empty(
                getattr(parameter, "ds_shape", parameter.shape), dtype=parameter.dtype, device="meta"
            )
            for name, parameter in self.heads.named_parameters(prefix="heads")
        }

    def compile_for_device(self, device: torch.device, sharded: bool = False) -> None:
        """On a GPU, compile the layers. Call it after adding adapters or recomputation.

        `sharded` weights, as under ZeRO-3, are swapped by hooks inside each layer, which then stays eager.
        """
        if device.type == "cuda" and not sharded:
            compile_layers(self)

    def forward(self, batch: Batch) -> Losses:
        """Return the contribution of `batch` to the losses of its global batch."""
        hidden = self.decode_batch(batch)
        logits = self.policy.language.get_output_embeddings()(hidden[batch.sources]).float()
        predicted = self.predict_latents(hidden, batch)
        latent_errors = measure_latent_errors(predicted, batch)
        outputs = Outputs(hidden, logits, predicted, hidden.index_select(0, batch.turn_sources))
        values = {
            name: term.compute_value(outputs, batch, getattr(self.heads, term.head_name, None))
            for name, term in self.terms.items()
        }
        total = torch.stack([term.weight * values[name] for name, term in self.terms.items()]).sum()
        return Losses(total, values, logits, latent_errors)

    def decode_batch(self, batch: Batch, has_queries: bool = True) -> Tensor:
        """Return the last hidden states of the flattened rows of `batch`, [rows x length, width]."""
        vision_tokens = self.policy.encode_frames(batch.frames, batch.spatial, batch.colour)
        placeholder_embeddings = {
            PlaceholderToken.FRAME: vision_tokens.index_select(0, batch.shown),
            PlaceholderToken.MEMORY: self.policy.pool_keyframes(vision_tokens).index_select(
                0, batch.keyframes
            ),
        }
        if has_queries:
            for placeholder, queries in self.predictors.get_query_embeddings(vision_tokens.device).items():
                placeholder_embeddings[placeholder] = queries.repeat(len(batch.next_spatial), 1)
        embeddings = self.policy.embed_tokens(batch.rows.tokens, placeholder_embeddings)
        return self.policy.decode_packed(embeddings, batch.rows).flatten(0, 1)

    def predict_latents(self, hidden: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return each predictor's float32 output, [turns, grid x grid, width], from `decode_batch`'s."""
        turn_count = len(batch.next_spatial)
        predicted = {}
        for placeholder, name in PREDICTOR_NAMES.items():
            if hasattr(self.predictors, name):
                query_count = turn_count * self._queries_per_turn
                indices = find_placeholder_indices(batch.rows.tokens, placeholder, query_count)
                query_states = hidden[indices].unflatten(0, (turn_count, -1))
                predicted[name] = getattr(self.predictors, name)(query_states).float()
        return predicted
