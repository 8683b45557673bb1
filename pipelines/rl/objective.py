"""The loss of group-relative policy optimisation, with one clipped probability ratio for each chunk."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from model.batch import Batch
from model.chunk_distribution import compute_chunk_log_probabilities, compute_entropy, compute_kl_divergence
from model.config import ModelConfig
from model.loading.checkpoint import Checkpoint
from model.losses import Outputs
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from model.modules.training_model import TrainingModel
from model.tokens.chunks import PREFIXES
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.rl.samples import RolloutBatch
from pipelines.train.metric_names import LATENT_SUBSCRIPTS


class PolicyOutputs(NamedTuple):
    """The result of a forward pass over the states of a batch."""

    log_probabilities: Tensor
    """[states, chunks]. Unless the trees have all prefixes, only those of the sampled chunks are valid."""
    latent_losses: dict[str, tuple[float, Tensor]]
    """The weight and the scalar value of each latent prediction loss, by metric name."""


class RlModel(TrainingModel):
    """Scores chunks. Loss heads, and the predictors without `latent_loss`, are frozen and only exported."""

    def __init__(
        self,
        config: ModelConfig,
        policy: Policy,
        predictors: Predictors,
        stage: ReinforcementLearning,
        action_tokens: Sequence[int],
    ) -> None:
        super().__init__(config, policy, predictors)
        self._stage = stage
        self._action_tokens = list(action_tokens)
        self.heads.requires_grad_(False)
        self.predictors.requires_grad_(stage.latent_loss)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint | None,
        config: ModelConfig,
        stage: ReinforcementLearning,
        action_tokens: Sequence[int],
    ) -> Self:
        """Return the model `config` on the CPU, with the weights of `checkpoint`."""
        assert checkpoint
        model = cls(config, checkpoint.load_policy(), checkpoint.load_predictors(), stage, action_tokens)
        checkpoint.load_heads(model.heads)
        return model

    def forward(self, batch: Batch) -> PolicyOutputs:  # type: ignore[override]
        """Return the distribution at each state of `batch`, which is the `inputs` of a `RolloutBatch`."""
        hidden = self.decode_batch(batch, self._stage.latent_loss)
        # As in the agent, the logits are float32. Rounding them to bfloat16 would move ratios by percents.
        action_head = self.policy.language.get_output_embeddings().weight[self._action_tokens].float()
        logits = (hidden.float() @ action_head.T).index_select(0, batch.sources)
        log_probabilities = compute_chunk_log_probabilities(
            logits.unflatten(0, (-1, len(PREFIXES))), self._stage.temperature
        )
        latent_losses = {}
        if self._stage.latent_loss and self.training:  # The reference policy is in eval mode.
            outputs = Outputs(hidden, logits, self.predict_latents(hidden, batch), hidden[:0])
            for name in outputs.predicted:
                term = self.terms[name]
                value = term.compute_value(outputs, batch, None)
                latent_losses[f"loss_{LATENT_SUBSCRIPTS[name]}"] = term.weight, value
        return PolicyOutputs(log_probabilities, latent_losses)


def compute_objective(
    stage: ReinforcementLearning,
    batch: RolloutBatch,
    outputs: PolicyOutputs,
    reference_log_probabilities: Tensor | None,
) -> dict[str, Tensor]:
    """Return the part of `batch` in an optimizer step's `loss` and its other metrics, as scalars by name.

    `reference_log_probabilities`, [states, chunks], are those of the starting policy if `kl_weight` is set.
    """
    log_probabilities = outputs.log_probabilities
    log_ratios = log_probabilities[batch.states, batch.chunks] - batch.old_log_probabilities
    ratios = log_ratios.exp()
    clipped_ratios = torch.where(
        batch.advantages > 0, ratios.clamp(max=1 + stage.clip_high), ratios.clamp(min=1 - stage.clip_low)
    ).clamp(max=stage.max_ratio)
    loss = -(clipped_ratios * batch.advantages) @ batch.weights
    metrics = {
        "loss_policy": loss,
        "clip_fraction": (clipped_ratios != ratios).float() @ batch.weights,
        "kl_old": (log_ratios.expm1() - log_ratios) @ batch.weights,
    }
    if stage.entropy_weight:
        entropy = compute_entropy(log_probabilities)[batch.states] @ batch.weights
        loss = loss - stage.entropy_weight * entropy
    if reference_log_probabilities is not None:
        divergences = compute_kl_divergence(log_probabilities, reference_log_probabilities)
        metrics["kl"] = divergences[batch.states] @ batch.weights
        loss = loss + stage.kl_weight * metrics["kl"]
    for name, (weight, value) in outputs.latent_losses.items():
        metrics[name] = value
        loss = loss + weight * value
    return {"loss": loss, **metrics}
