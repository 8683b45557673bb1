"""The memory and the operations of an `rl` stage.

Rollouts are assumed to be as long as the expert's and to share nothing, and half of the groups to be dropped.
"""

import math
import statistics

from model.tokens.chunks import PREFIXES
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.orchestration.training_memory import TrainingMemory
from prospect.actions import CHUNK_LENGTH

ASSUMED_OVERSAMPLING = 2


class RlCost(TrainingMemory):
    """Adds the rollouts, the reference policy and the teacher to the estimates of training."""

    _stage: ReinforcementLearning

    @property
    def rollout_count(self) -> int:
        """The number of rollouts over all updates, including those of dropped groups."""
        stage = self._stage
        return round(stage.steps * self._oversampling * stage.groups * stage.group_size)

    @property
    def flops(self) -> float:
        """The FLOPs of all rollouts and updates."""
        stage = self._stage
        cost = self._cost
        prefix_count = len(PREFIXES) - 1
        turn_tokens = cost.count_tokens(cost.config.window) / cost.config.window
        rollout_flops = cost.vision_flops + cost.spatial_flops
        rollout_flops += cost.estimate_language_flops(round(turn_tokens + prefix_count))
        token_count = round(turn_tokens + stage.needs_all_prefixes * prefix_count)
        training_flops = cost.estimate_training_flops(token_count, 1, not stage.vision_learning_rate)
        if stage.activation_checkpointing:
            training_flops *= 4 / 3
        if stage.kl_weight:
            training_flops += cost.vision_flops + cost.estimate_language_flops(token_count)
        teacher_flops = stage.latent_loss * cost.vision_flops
        turn_flops = self._oversampling * rollout_flops + stage.passes * training_flops + teacher_flops
        return stage.steps * self._trained_turn_count * turn_flops

    @property
    def gpu_bytes(self) -> int:
        """The peak on each GPU, in training or in the rollouts, without the spatial encoder."""
        stage = self._stage
        cost = self._cost
        model_bytes = cost.element_bytes * cost.total_parameters
        frozen_bytes = model_bytes if stage.kl_weight else 0
        frozen_bytes += stage.latent_loss * cost.element_bytes * cost.vision_parameters
        # The agent shares the live weights, unless they are sharded or merged with adapters.
        replica_bytes = model_bytes if stage.zero == 3 or stage.lora else 0
        rollout_bytes = self._estimate_resident_bytes() + replica_bytes + self._estimate_kv_cache_bytes()
        return round(frozen_bytes + max(super().gpu_bytes, rollout_bytes))

    @property
    def _oversampling(self) -> float:
        return min(self._stage.oversampling, ASSUMED_OVERSAMPLING)

    @property
    def _trained_turn_count(self) -> float:
        """The number of turns that one update trains on."""
        stage = self._stage
        max_turn_count = math.ceil(stage.max_steps / CHUNK_LENGTH)
        turn_count = statistics.fmean(min(length, max_turn_count) for length in self._episodes.lengths)
        return stage.groups * stage.group_size * turn_count

    def _estimate_kv_cache_bytes(self) -> float:
        stage = self._stage
        cost = self._cost
        config = cost.config
        sizes = config.backbone.language
        token_elements = 2 * sizes.num_hidden_layers * sizes.num_key_value_heads * sizes.head_size
        window_tokens = cost.count_tokens(config.window, config.keyframes, self._episodes.max_text_length)
        rank_rollout_count = (
            math.ceil(self._oversampling * stage.groups / self._world_size) * stage.group_size
        )
        stream_count = min(max(stage.batch, stage.group_size), rank_rollout_count)
        return stream_count * window_tokens * token_elements * cost.element_bytes

    def _estimate_batch_bytes(self) -> float:
        cost = self._cost
        semantic_bytes = cost.count_latent_bytes(semantic=True) - cost.count_latent_bytes(semantic=False)
        return self._trained_turn_count * (cost.frame_bytes + self._stage.latent_loss * semantic_bytes)
