"""The peak memory of one micro-batch's forward and backward passes, apart from parameters and gradients."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from model.config import TransformerSizes
from model.cost import CHARACTERS_PER_TOKEN, CostModel
from prospect.actions import CHUNK_LENGTH

FLOAT32_BYTES = 4


class BatchShape(NamedTuple):
    """The counts that determine the memory of a sample or a micro-batch."""

    token_count: float
    """Number of tokens, including padding."""
    frame_count: float
    """Number of frames, including keyframes, each of which needs a full vision encoder pass."""
    prediction_count: float
    """Number of predicted frames: one per turn of a window, and one per conversation."""
    label_count: float


class UnitBytes(NamedTuple):
    """The memory of one token or frame."""

    saved: int
    """Bytes that are held from the forward pass until the backward pass reaches them."""
    workspace: int
    """Bytes that are held only while one layer runs."""


@dataclass(frozen=True)
class ActivationEstimator:
    """Estimates activation memory in eager execution. Compiled layers save fewer tensors."""

    cost: CostModel
    checkpointing: bool
    frozen_vision: bool

    def estimate_peak_bytes(self, shape: BatchShape, gradient_bytes: int = 0) -> int:
        """Return the peak bytes of a micro-batch of `shape`.

        `gradient_bytes` is the temporary memory needed to accumulate the largest parameter's gradient.
        """
        # The logits outlive the backward pass.
        logit_bytes = shape.label_count * self.cost.config.backbone.language.vocab_size * FLOAT32_BYTES
        saved_bytes = (
            shape.token_count * self._token_bytes.saved
            + shape.frame_count * self._frame_bytes.saved
            + shape.prediction_count * self._prediction_bytes
        )
        workspace_bytes = max(
            shape.token_count * self._token_bytes.workspace,
            shape.frame_count * self._frame_bytes.workspace,
            2 * logit_bytes,  # Their log-softmax or gradient, and the previous micro-batch's logits.
            gradient_bytes,
        )
        return round(saved_bytes + logit_bytes + workspace_bytes)

    def estimate_window_shape(self, turn_count: int, keyframe_count: int, text_length: int = 0) -> BatchShape:
        """Return the shape of a navigation window whose instruction has `text_length` characters."""
        token_count = self.cost.count_tokens(turn_count, keyframe_count, text_length)
        return BatchShape(token_count, turn_count + keyframe_count, turn_count, turn_count * CHUNK_LENGTH)

    def estimate_conversation_shape(self, frame_count: int, text_length: int) -> BatchShape:
        """Return the shape of a VQA sample. As a worst case, all `text_length` characters count as labels."""
        token_count = self.cost.count_tokens(0, 0, text_length) + frame_count * self.cost.config.grid**2
        return BatchShape(token_count, frame_count, 1, text_length // CHARACTERS_PER_TOKEN)

    @cached_property
    def _token_bytes(self) -> UnitBytes:
        sizes = self.cost.config.backbone.language
        # Two RMS norms with float32 inputs, attention's inputs and output, and a gated MLP.
        layer_elements = 8 * sizes.hidden_size + 4 * sizes.attention_width + 4 * sizes.intermediate_size
        if sizes.model_type == "qwen3":  # It also has RMS norms on the queries and the keys.
            layer_elements += 3 * (sizes.attention_width + sizes.num_key_value_heads * sizes.head_size)
        layers = self._estimate_layer_bytes(sizes, layer_elements)
        final_norm_bytes = 4 * sizes.hidden_size * self.cost.element_bytes
        return layers._replace(saved=layers.saved + final_norm_bytes)

    @cached_property
    def _frame_bytes(self) -> UnitBytes:
        backbone = self.cost.config.backbone
        sizes = backbone.vision
        patch_count = sizes.side**2
        # Two layer norms, attention's inputs and output, and a plain MLP.
        layer_elements = 8 * sizes.hidden_size + 2 * sizes.intermediate_size
        projector_elements = 2 * backbone.language.hidden_size
        if backbone.is_qwen_vl:
            layer_elements += 2 * sizes.hidden_size  # The rotated queries and keys.
            projector_elements = 5 * backbone.level_count * sizes.hidden_size
        if self.cost.has_gated_vision_mlp:
            layer_elements += 4 * sizes.hidden_size + 2 * sizes.intermediate_size
        # A frozen encoder has no backward pass, so it neither saves nor recomputes anything.
        layers = self._estimate_layer_bytes(sizes, 0 if self.frozen_vision else layer_elements)
        fusion_and_projector = (5 * sizes.hidden_size + projector_elements) * self.cost.element_bytes
        patch_bytes = fusion_and_projector + (0 if self.frozen_vision else layers.saved)
        return UnitBytes(self.cost.frame_bytes + patch_count * patch_bytes, patch_count * layers.workspace)

    @cached_property
    def _prediction_bytes(self) -> int:
        """Bytes of the predictor layers (never checkpointed), the target and the loss's float32 terms."""
        config = self.cost.config
        sizes = config.prediction
        layer_elements = 20 * config.grid**2 * sizes.heads * sizes.head_size
        decoder_bytes = len(sizes.modalities) * sizes.layers * layer_elements * self.cost.element_bytes
        return decoder_bytes + 6 * self.cost.count_latent_bytes(semantic=True)

    def _estimate_layer_bytes(self, sizes: TransformerSizes, layer_elements: int) -> UnitBytes:
        """Return the bytes per position if each layer's backward pass reads `layer_elements` elements."""
        saved = sizes.num_hidden_layers * (sizes.hidden_size if self.checkpointing else layer_elements)
        mlp_gradients = 2 * sizes.intermediate_size
        workspace = mlp_gradients + (layer_elements if self.checkpointing else 0)
        return UnitBytes(saved * self.cost.element_bytes, workspace * self.cost.element_bytes)
