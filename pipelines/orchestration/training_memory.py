"""The GPU memory, host memory and disk space of a training stage, from its settings and its data's sizes.

The estimates model DeepSpeed's allocations, and `test_training_memory.py` compares the two.
"""

from collections.abc import Sequence

from model.activations import FLOAT32_BYTES, BatchShape
from model.card import Card
from pipelines.config.stages.train import Optimization, Train
from pipelines.data.frame_datasets import DatasetSize
from pipelines.train.batching import MAX_BUCKET_ELEMENTS, PREFETCH_STEP_COUNT, build_packer

OPTIMIZER_BYTES = 3 * FLOAT32_BYTES
"""For each trained parameter: the master weight and Adam's two moments."""
MAX_SUB_GROUP_ELEMENTS = 10**9
"""ZeRO-3 updates this many parameters at a time."""


class TrainingMemory:
    """Estimates for training `card`'s model with `stage` on `world_size` ranks, from the datasets' sizes."""

    def __init__(
        self,
        card: Card,
        stage: Optimization,
        world_size: int,
        episodes: DatasetSize,
        questions: Sequence[DatasetSize],
    ) -> None:
        self._stage = stage
        self._world_size = world_size
        self._packer = build_packer(card, stage)
        self._episodes = episodes
        self._questions = questions
        cost = self._packer.estimator.cost
        self._cost = cost
        sizes = card.model.backbone.language
        language_count = cost.language_parameters + cost.embedding_parameters
        adapter_count = cost.count_adapter_parameters(stage.lora.rank) if stage.lora else 0
        vision_count = cost.vision_parameters if stage.vision_learning_rate else 0
        self._parameter_count = cost.total_parameters + adapter_count
        self._trained_count = (adapter_count or language_count) + cost.added_parameters + vision_count
        self._largest_count = sizes.hidden_size * max(sizes.vocab_size, sizes.intermediate_size)
        # With LoRA, the largest trained parameter is the projector's.
        self._largest_trained_count = sizes.hidden_size**2 if stage.lora else self._largest_count

    @property
    def gpu_bytes(self) -> int:
        """The peak on each GPU: in the worst micro-batch, in the update or at start-up."""
        estimator = self._packer.estimator
        gradient_bytes = self._estimate_gradient_workspace_bytes()
        pass_bytes = max(
            estimator.estimate_peak_bytes(shape, gradient_bytes) for shape in self._list_worst_shapes()
        )
        transient_bytes = max(pass_bytes + self._estimate_bucket_bytes(), self._estimate_update_bytes())
        # Even under ZeRO-3, each rank first loads the complete model.
        start_up_bytes = self._cost.element_bytes * self._parameter_count
        return round(max(self._estimate_resident_bytes() + transient_bytes, start_up_bytes))

    @property
    def offloaded_bytes(self) -> int:
        """The optimizer's state and gradients in host memory, summed over ranks."""
        if not self._stage.offload_optimizer:
            return 0
        width = self._cost.element_bytes
        if self._stage.zero == 3:  # ZeRO-3 also accumulates gradients in host memory.
            return (OPTIMIZER_BYTES + 2 * FLOAT32_BYTES) * self._trained_count
        staging_bytes = width * self._largest_trained_count * self._world_size
        return (OPTIMIZER_BYTES + FLOAT32_BYTES + width) * self._trained_count + staging_bytes

    @property
    def host_bytes(self) -> int:
        """The peak host memory over all ranks, excluding weights that are memory-mapped from files."""
        is_random = self._cost.config.backbone.is_random and not self._stage.checkpoint
        start_up_bytes = (
            self._world_size * self._cost.element_bytes * self._parameter_count if is_random else 0
        )
        return round(max(start_up_bytes, self.offloaded_bytes + self._estimate_batch_bytes()))

    @property
    def snapshot_bytes(self) -> int:
        """The size of one snapshot, summed over ranks."""
        return OPTIMIZER_BYTES * self._trained_count

    def _list_worst_shapes(self) -> list[BatchShape]:
        """A micro-batch that fills the packer's budget, and the largest samples of each input."""
        estimator = self._packer.estimator
        config = self._cost.config
        windows = (
            estimator.estimate_window_shape(
                len(turns), len(config.select_keyframes(turns.start)), self._episodes.max_text_length
            )
            for turns in config.split_windows(max(self._episodes.lengths))
        )
        conversations = (
            estimator.estimate_conversation_shape(max(size.lengths), size.max_text_length)
            for size in self._questions
        )
        return [self._packer.budget_shape, *windows, *conversations]

    def _estimate_resident_bytes(self) -> float:
        stage = self._stage
        world_size = self._world_size
        weight_bytes = (
            self._cost.element_bytes * self._parameter_count / (world_size if stage.zero == 3 else 1)
        )
        gradient_bytes = FLOAT32_BYTES * self._trained_count / (world_size if stage.zero > 1 else 1)
        if not stage.offload_optimizer:
            return weight_bytes + gradient_bytes + OPTIMIZER_BYTES * self._trained_count / world_size
        if stage.zero == 3:
            return weight_bytes
        return weight_bytes + gradient_bytes + self._cost.element_bytes * self._largest_trained_count

    def _estimate_bucket_bytes(self) -> int:
        """What ZeRO holds throughout a micro-batch: the reduction bucket and ZeRO-3's prefetched weights."""
        stage = self._stage
        if stage.zero == 1 and not stage.offload_optimizer:
            return 0
        bucket_bytes = self._cost.element_bytes * min(self._trained_count, MAX_BUCKET_ELEMENTS)
        return bucket_bytes + (self._cost.element_bytes * self._largest_count if stage.zero == 3 else 0)

    def _estimate_gradient_workspace_bytes(self) -> int:
        """The largest gradient and its float32 copy."""
        return (self._cost.element_bytes + FLOAT32_BYTES) * self._largest_trained_count

    def _estimate_update_bytes(self) -> float:
        stage = self._stage
        shard_count = self._trained_count / self._world_size
        if stage.zero == 3:
            element_bytes = self._cost.element_bytes if stage.offload_optimizer else FLOAT32_BYTES
            return element_bytes * min(shard_count, MAX_SUB_GROUP_ELEMENTS)
        norm_bytes = 8 * min(shard_count, self._largest_trained_count)  # A float64 copy of a gradient.
        if stage.zero == 2:
            return norm_bytes
        return norm_bytes + FLOAT32_BYTES * shard_count if stage.offload_optimizer else 0

    def _estimate_batch_bytes(self) -> float:
        """Besides the prefetched steps, one is being trained on and one is being replaced."""
        stage = self._stage
        assert isinstance(stage, Train)
        return (PREFETCH_STEP_COUNT + 2) * stage.windows * self._estimate_mean_sample_bytes(stage)

    def _estimate_mean_sample_bytes(self, stage: Train) -> float:
        """Return the mean size of a sample's decoded frames and latents, assuming full windows."""
        cost = self._cost
        config = self._cost.config
        window_bytes = (config.window + config.keyframes) * cost.frame_bytes
        window_bytes += config.window * cost.count_latent_bytes(semantic=True)
        frame_counts = [count for size in self._questions for count in size.lengths]
        if not frame_counts:
            return window_bytes
        conversation_bytes = cost.frame_bytes * sum(frame_counts) / len(frame_counts)
        return window_bytes + stage.question_share * (conversation_bytes - window_bytes)
