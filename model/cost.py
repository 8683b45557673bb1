"""Counts of parameters, operations and bytes, from a configuration alone. They are estimates."""

from dataclasses import dataclass

from model.config import ModelConfig
from model.encoders import get_spatial_width, load_encoder
from model.qwen_config import MERGE_SIZE, Qwen25VlSettings
from prospect.embodiment import Camera

TURN_OVERHEAD_TOKENS = 14
"""Tokens of one turn's action chunk and chat template."""
WINDOW_OVERHEAD_TOKENS = 60
CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class CostModel:
    """Estimates the size and cost of the model `config` on frames from `camera`."""

    config: ModelConfig
    camera: Camera

    @property
    def element_bytes(self) -> int:
        """Bytes per tensor element at the model's precision."""
        return 2 if self.config.precision == "bfloat16" else 4

    @property
    def language_parameters(self) -> int:
        """Number of parameters in the language model's layers, excluding the embeddings."""
        sizes = self.config.backbone.language
        key_value_ratio = sizes.num_key_value_heads / sizes.num_attention_heads
        layer = 2 * (1 + key_value_ratio) * sizes.attention_width + 3 * sizes.intermediate_size
        return round(sizes.num_hidden_layers * sizes.hidden_size * layer)

    @property
    def embedding_parameters(self) -> int:
        """Number of parameters in the input embeddings and the output head."""
        return 2 * self.config.backbone.language.vocab_size * self.config.backbone.language.hidden_size

    @property
    def vision_parameters(self) -> int:
        """Number of parameters in the vision encoder's layers."""
        sizes = self.config.backbone.vision
        mlp_matrix_count = 3 if self.has_gated_vision_mlp else 2
        layer = 4 * sizes.hidden_size + mlp_matrix_count * sizes.intermediate_size
        return sizes.num_hidden_layers * sizes.hidden_size * layer

    @property
    def has_gated_vision_mlp(self) -> bool:
        """Whether the vision encoder's layers have gated MLPs and RMS norms, as a language model's do."""
        return isinstance(self.config.backbone.settings, Qwen25VlSettings)

    @property
    def projector_parameters(self) -> int:
        """Number of parameters in the projector: a two-layer MLP, or Qwen-VL's merger for each level."""
        backbone = self.config.backbone
        language = backbone.language.hidden_size
        if backbone.is_qwen_vl:
            merged_width = MERGE_SIZE**2 * backbone.vision.hidden_size
            return backbone.level_count * merged_width * (merged_width + language)
        return (backbone.vision.hidden_size + language) * language

    @property
    def added_parameters(self) -> int:
        """Number of parameters in the fusion, the projector and the predictors."""
        vision = self.config.backbone.vision.hidden_size
        language = self.config.backbone.language.hidden_size
        prediction = self.config.prediction
        width = prediction.heads * prediction.head_size
        fusion = 0
        if self.config.fusion.form != "none":
            fusion = 2 * vision * (vision + get_spatial_width(self.config.spatial))
        decoders = len(prediction.modalities) * width * (16 * prediction.layers * width + language)
        return fusion + self.projector_parameters + decoders

    @property
    def total_parameters(self) -> int:
        """Number of parameters in the policy and the predictors, excluding the spatial encoder."""
        language_count = self.language_parameters + self.embedding_parameters
        return language_count + self.vision_parameters + self.added_parameters

    def count_adapter_parameters(self, rank: int) -> int:
        """Return the number of parameters in LoRA adapters of `rank`."""
        sizes = self.config.backbone.language
        layer = 8 * sizes.hidden_size + 2 * sizes.attention_width + 3 * sizes.intermediate_size
        return rank * sizes.num_hidden_layers * layer

    def count_tokens(self, frame_count: int, keyframe_count: int = 0, character_count: int = 0) -> int:
        """Return the number of tokens in a training sample with `character_count` characters of text."""
        prediction = self.config.prediction
        turn_tokens = (
            self.config.grid**2 + len(prediction.modalities) * prediction.queries + TURN_OVERHEAD_TOKENS
        )
        text_tokens = WINDOW_OVERHEAD_TOKENS + character_count // CHARACTERS_PER_TOKEN
        return frame_count * turn_tokens + keyframe_count * self.config.tokens_per_keyframe + text_tokens

    def estimate_language_flops(self, token_count: int) -> float:
        """Return the FLOPs of a language model forward pass over `token_count` tokens."""
        return 2.0 * self.language_parameters * token_count

    @property
    def vision_flops(self) -> float:
        """FLOPs of the vision encoder's forward pass on one frame, including Qwen-VL's mergers."""
        backbone = self.config.backbone
        sizes = backbone.vision
        patch_count = sizes.side**2
        attention_products = 2 * patch_count * sizes.hidden_size * sizes.num_hidden_layers
        merger_products = self.config.grid**2 * self.projector_parameters if backbone.is_qwen_vl else 0
        return 2.0 * (patch_count * (self.vision_parameters + attention_products) + merger_products)

    @property
    def spatial_flops(self) -> float:
        """FLOPs of the spatial encoder's forward pass on one frame."""
        return load_encoder(self.config.spatial).flops(self.config.spatial, self.camera)

    def estimate_training_flops(self, token_count: int, frame_count: int, frozen_vision: bool) -> float:
        """Return the FLOPs of a sample's forward and backward passes, without padding or recomputation."""
        return (
            3 * self.estimate_language_flops(token_count)
            + (1 if frozen_vision else 3) * self.vision_flops * frame_count
        )

    @property
    def frame_bytes(self) -> int:
        """Bytes of the student's input for one frame: its RGB pixels and F^3D."""
        return 3 * self.camera.width * self.camera.height + self.count_latent_bytes(semantic=False)

    def count_latent_bytes(self, semantic: bool) -> int:
        """Return the bytes of one frame's F^3D, plus those of its F^2D if `semantic` is true."""
        channels = get_spatial_width(self.config.spatial) + semantic * self.config.backbone.vision.hidden_size
        return self.config.grid**2 * channels * self.element_bytes
