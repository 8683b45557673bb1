"""The settings that define a model. The defaults are the paper's. This module does not import torch."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from model.plugin_kinds import BACKBONES, ENCODERS, parse_plugin_settings, validate_name
from model.qwen_config import MERGE_SIZE, Qwen25VlSettings, QwenVlSettings
from model.vggt_config import VggtSizes
from prospect.plugins import PluginSettings
from prospect.settings import EXCLUDE_FROM_FINGERPRINT, FINGERPRINT_IF_NON_DEFAULT, Settings, hash_json

LATENTS_VERSION = 1
"""Increment this when unchanged teacher settings would give different latents. A golden test checks it."""


class Prompt(Settings):
    """The prompt templates. The defaults are for Qwen2, and a pretrained backbone may have its own.

    A window consists of `opening`, `memory` if there are keyframes, and then for each turn `observation`, the
    action chunk and `closing`.
    """

    opening: str = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        "You steer a robot. Answer each view with up to four actions: "
        "↑ steps forward, ← and → turn, and STOP ends the route. The route is:\n{instruction}\n"
    )
    """Text that starts each navigation window. It contains `{instruction}` once."""
    memory: str = "Earlier views: {memory}\n"
    """Text that presents the keyframes, if a window has any. It contains `{memory}` once."""
    keyframe: Annotated[str, FINGERPRINT_IF_NON_DEFAULT] = "{frame}"
    """Text that presents each keyframe within `{memory}`. It contains `{frame}` once."""
    observation: str = "{frame}<|im_end|>\n<|im_start|>assistant\n"
    """Text that presents each turn's frame. It contains `{frame}` once."""
    first_observation: Annotated[str | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Text that replaces `observation` in the first turn of each window. It contains `{frame}` once."""
    closing: str = "<|im_end|>\n<|im_start|>user\n"
    """Text that follows each action chunk or answer. Its first token is trained as the end of an answer."""
    actions: tuple[str, str, str, str] = ("STOP", "↑", "←", "→")
    """The texts of stop, forward, left and right, in that order. Each must be one token."""
    chat_opening: str = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
    """Text that starts a question-answering sample.

    Each exchange then has one `chat_frame` per frame, `question`, the answer and `closing`.
    """
    chat_frame: str = "{frame}"
    """Text that presents one frame of a question-answering sample. It contains `{frame}` once."""
    question: str = "\n{question}<|im_end|>\n<|im_start|>assistant\n"
    """Text that presents a question. It contains `{question}` once."""

    @model_validator(mode="after")
    def _validate_placeholders(self) -> Self:
        placeholders = {"opening": "instruction", "memory": "memory", "question": "question"}
        placeholders |= dict.fromkeys(["keyframe", "observation", "first_observation", "chat_frame"], "frame")
        for field, placeholder in placeholders.items():
            template = getattr(self, field)
            if template is not None and template.count(f"{{{placeholder}}}") != 1:
                raise ValueError(f"{field} must hold {{{placeholder}}} exactly once")
        return self


class TransformerSizes(Settings):
    """The sizes of a transformer. Fields are named as in the transformers library."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt

    @model_validator(mode="after")
    def _validate_head_counts(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


class VisionSizes(TransformerSizes):
    """The vision encoder's sizes.

    The defaults are SigLIP so400m without its last layer, as in LLaVA-Video.
    """

    hidden_size: PositiveInt = 1152
    """Hidden width of the vision encoder."""
    intermediate_size: PositiveInt = 4304
    """MLP width of the vision encoder."""
    num_hidden_layers: PositiveInt = 26
    """Number of layers in the vision encoder."""
    num_attention_heads: PositiveInt = 16
    """Number of attention heads in the vision encoder."""
    image_size: PositiveInt = 384
    """Side in pixels of the square to which frames are resized for the vision encoder."""
    patch_size: PositiveInt = 14
    """Side in pixels of one vision encoder patch."""
    layer_norm_eps: float = 1e-6
    """Epsilon of the vision encoder's layer norms."""

    @property
    def side(self) -> int:
        """Number of patches along each edge of the image."""
        return self.image_size // self.patch_size


class LanguageSizes(TransformerSizes):
    """The language model's sizes. The defaults are those of Qwen2-7B."""

    model_type: Literal["qwen2", "llama", "qwen3"] = "qwen2"
    """Architecture of the language model, as named in transformers."""
    hidden_size: PositiveInt = 3584
    """Hidden width of the language model."""
    intermediate_size: PositiveInt = 18944
    """MLP width of the language model."""
    num_hidden_layers: PositiveInt = 28
    """Number of layers in the language model."""
    num_attention_heads: PositiveInt = 28
    """Number of query heads in the language model."""
    num_key_value_heads: PositiveInt = 4
    """Number of key-value heads in the language model."""
    head_dim: Annotated[PositiveInt | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """Width of each attention head. By default it is `hidden_size` / `num_attention_heads`."""
    vocab_size: int = Field(152064, ge=16)
    """Number of tokens in the language model's vocabulary."""
    rope_theta: float = 1e6
    """Base of the language model's rotary position embedding."""
    rms_norm_eps: float = 1e-6
    """Epsilon of the language model's RMS norms."""

    @model_validator(mode="after")
    def _validate_head_groups(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        return self

    @property
    def head_size(self) -> int:
        """Width of each attention head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def attention_width(self) -> int:
        """Total width of the query heads."""
        return self.num_attention_heads * self.head_size


class WeightsConfig(Settings):
    """The source of a module's initial weights."""

    weights: Annotated[str, EXCLUDE_FROM_FINGERPRINT]
    """Location of the pretrained weights, or `random` for random initialization. There is no default."""
    checksum: str | None = None
    """Checksum of the weight files. It is filled in when they are read, and verified if already set."""

    @property
    def is_random(self) -> bool:
        """Whether the weights are initialized randomly."""
        return self.weights == "random"


class BackboneConfig(WeightsConfig):
    """The video language model: a vision encoder, a projector and a causal language model.

    `weights` is a name on the Hugging Face hub or a directory, whose `config.json` gives the sizes.
    `NAME@REVISION` selects a commit, tag or branch on the hub.
    """

    family: str = "llava"
    """Backbone family: a module in `model/backbones`, an entry point or `module:NAME`.

    A module in `model/backbones` is detected from the weights.
    """
    settings: PluginSettings = None
    """Settings of a family that has a settings class."""
    vision: VisionSizes = VisionSizes()
    language: LanguageSizes = LanguageSizes()

    @field_validator("family")
    @classmethod
    def _validate_family(cls, name: str, info: ValidationInfo) -> str:
        return validate_name(BACKBONES, name, info)

    @field_validator("settings")
    @classmethod
    def _parse_settings(cls, values: Any, info: ValidationInfo) -> Any:
        return parse_plugin_settings(BACKBONES, info.data.get("family"), values, info)

    @property
    def is_qwen_vl(self) -> bool:
        """Whether the family is a Qwen-VL, in which a frame's tokens have row and column positions."""
        return isinstance(self.settings, QwenVlSettings)

    @property
    def level_count(self) -> int:
        """Number of tensors that represent a frame: its input embeddings, and one per DeepStack layer."""
        return 1 + len(self.settings.deepstack_layers) if self.is_qwen_vl else 1

    def validate_qwen_sizes(self, grid: int) -> None:
        """Raise `ValueError` unless a Qwen-VL's sizes fit its settings and `grid` tokens per side."""
        vision = self.vision
        token_size = MERGE_SIZE * vision.patch_size
        if vision.image_size != grid * token_size:
            raise ValueError(f"backbone.vision.image_size must be {grid * token_size} for a grid of {grid}")
        if vision.hidden_size % (4 * vision.num_attention_heads):
            raise ValueError("backbone.vision.hidden_size must be a multiple of 4 x num_attention_heads")
        if any(index >= vision.num_hidden_layers for index in self.settings.deepstack_layers):
            raise ValueError(f"deepstack_visual_indexes must be less than {vision.num_hidden_layers}")
        if isinstance(self.settings, Qwen25VlSettings):
            if 2 * sum(self.settings.mrope_section) != self.language.head_size:
                raise ValueError(f"mrope_section must sum to half the head size, {self.language.head_size}")
            if self.settings.window_size < token_size:
                raise ValueError(f"window_size must be at least {token_size}")


class Cut3rConfig(WeightsConfig):
    """CUT3R's settings. `weights` is a `.pth` file. The default sizes fit both released checkpoints."""

    image_size: PositiveInt = 512
    """Size in pixels to which frames are scaled for CUT3R. `crop` selects the side that it applies to."""
    crop: Literal["none", "square"] = "none"
    """How frames are fitted for CUT3R.

    `none` scales the long side to `image_size`. `square` scales the short side and crops the centre.
    """
    restart_every: PositiveInt | None = None
    """Number of turns after which the spatial encoder's state is reset.

    By default it is never reset. CUT3R was trained on at most 64 views.
    """
    patch_size: PositiveInt = 16
    """Side in pixels of one CUT3R patch."""
    enc_embed_dim: PositiveInt = 1024
    """Width of CUT3R's image encoder."""
    enc_depth: PositiveInt = 24
    """Number of layers in CUT3R's image encoder."""
    enc_num_heads: PositiveInt = 16
    """Number of attention heads in CUT3R's image encoder."""
    dec_embed_dim: PositiveInt = 768
    """Width of CUT3R's decoders and of its output features."""
    dec_depth: PositiveInt = 12
    """Number of layers in each of CUT3R's two decoders."""
    dec_num_heads: PositiveInt = 12
    """Number of attention heads in CUT3R's image decoder."""
    state_dec_num_heads: PositiveInt = 16
    """Number of attention heads in CUT3R's state decoder."""
    state_size: PositiveInt = 768
    """Number of tokens in CUT3R's recurrent state."""
    local_mem_size: PositiveInt = 256
    """Number of tokens in CUT3R's pose memory."""
    local_mem_depth: PositiveInt = 2
    """Number of layers that read CUT3R's pose memory, and of layers that write it."""
    mlp_ratio: PositiveInt = 4
    """Ratio of MLP width to hidden width in CUT3R's layers."""
    rope_base: float = 100.0
    """Base of CUT3R's rotary position embedding."""
    layer_norm_eps: float = 1e-6
    """Epsilon of CUT3R's layer norms."""

    @model_validator(mode="after")
    def _validate_head_counts(self) -> Self:
        pairs = [("enc_embed_dim", "enc_num_heads"), ("dec_embed_dim", "dec_num_heads")]
        for width, heads in [*pairs, ("dec_embed_dim", "state_dec_num_heads")]:
            if getattr(self, width) % (4 * getattr(self, heads)):
                raise ValueError(f"{width} must be a multiple of 4 x {heads}")
        return self


class SpatialConfig(Cut3rConfig):
    """The spatial encoder. `weights` and `restart_every` apply to any encoder, and the sizes to CUT3R."""

    encoder: Annotated[str, FINGERPRINT_IF_NON_DEFAULT] = "cut3r"
    """Spatial encoder: `cut3r`, `vggt`, `infinite_vggt`, an entry point or `module:NAME`."""
    settings: PluginSettings = None
    """Settings of an encoder that has a settings class."""
    vggt: Annotated[VggtSizes, FINGERPRINT_IF_NON_DEFAULT] = VggtSizes()

    @field_validator("encoder")
    @classmethod
    def _validate_encoder(cls, name: str, info: ValidationInfo) -> str:
        return validate_name(ENCODERS, name, info)

    @field_validator("settings")
    @classmethod
    def _parse_settings(cls, values: Any, info: ValidationInfo) -> Any:
        return parse_plugin_settings(ENCODERS, info.data.get("encoder"), values, info)

    @property
    def module_name(self) -> str:
        """The name of the network among a checkpoint's tensors. An import path is not a valid one."""
        return self.encoder if ENCODERS.is_builtin(self.encoder) else "plugin"


class FusionConfig(Settings):
    """The cross-attention from semantic to spatial features (equation 8)."""

    form: Literal["residual", "literal", "none"] = "residual"
    """How spatial features are fused.

    `residual` adds the cross-attention output to SigLIP's features. `literal` is equation 8 as printed, which
    passes none of SigLIP's content on. `none` uses SigLIP only.
    """
    head_size: PositiveInt = 64
    """Width of each attention head in residual fusion."""


class PredictionConfig(Settings):
    """The predictive branch, which exists in training only."""

    targets: Annotated[Literal["both", "2d", "3d", "none"], FINGERPRINT_IF_NON_DEFAULT] = "both"
    """The latents of the next frame that are predicted.

    A modality that is not predicted has no query tokens and no decoder.
    """
    mask: Annotated[Literal["streaming", "leaky", "unisolated"], FINGERPRINT_IF_NON_DEFAULT] = "streaming"
    """Attention mask of the query tokens (Table V).

    `streaming` is the paper's. `leaky` puts all queries after the window, under a causal mask. `unisolated`
    lets a turn's 2D and 3D queries attend to each other.
    """
    queries: PositiveInt = 9
    """Number of query tokens per turn and modality."""
    layers: PositiveInt = 2
    """Number of layers in each prediction decoder."""
    heads: PositiveInt = 12
    """Number of attention heads in each prediction decoder, whose width is `heads` x `head_size`."""
    head_size: PositiveInt = 64
    """Width of each attention head in the prediction decoders."""
    gamma: NonNegativeFloat = 0.01
    """Weight of the prediction loss relative to the navigation loss (equation 15)."""
    alpha: NonNegativeFloat = 0.25
    """Weight of the 2D term within the prediction loss (equation 15)."""
    beta: NonNegativeFloat = 0.75
    """Weight of the 3D term within the prediction loss (equation 15)."""

    @property
    def modalities(self) -> list[str]:
        """The predicted modalities: a subset of `2d` and `3d`, in that order."""
        return [modality for modality in ("2d", "3d") if self.targets in (modality, "both")]


class ModelConfig(Settings):
    """All settings that define a model."""

    backbone: BackboneConfig
    spatial: SpatialConfig
    fusion: FusionConfig = FusionConfig()
    prediction: PredictionConfig = PredictionConfig()
    losses: Annotated[dict[str, float], FINGERPRINT_IF_NON_DEFAULT] = {}
    """Weights of additional loss terms, by plugin name. Stages that continue the checkpoint inherit them."""
    prompt: Prompt = Prompt()
    grid: PositiveInt = 14
    """Side of the square grid of tokens that represents a frame, in the language model and in teacher
    latents. For Qwen-VL it also sets the size to which frames are resized.
    """
    window: PositiveInt = 8
    """Number of turns after which the language model's context restarts."""
    keyframes: NonNegativeInt = 8
    """Maximum number of earlier frames that a window receives as long-term memory."""
    keyframe_tokens: Literal["one", "all"] = "one"
    """Tokens per keyframe. `one` averages them into one token. `all` keeps them all, as StreamVLN does."""
    action_history: Annotated[Literal["visible", "masked"], FINGERPRINT_IF_NON_DEFAULT] = "visible"
    """Whether a turn attends to the chunks that were executed earlier in its window.

    `visible` is the paper's. With `masked`, a turn attends to the instruction and the frames only.
    """
    precision: Literal["float32", "bfloat16"] = "bfloat16"
    """Floating-point type of the weights and the cached latents."""
    seed: int = 0
    """Random seed for every weight that is not loaded from a file."""

    @field_validator("losses")
    @classmethod
    def _reject_import_paths(cls, losses: dict[str, float]) -> dict[str, float]:
        """Training inherits these names from a checkpoint, which must not choose what is imported."""
        for name in losses:
            if ":" in name:
                raise ValueError(
                    f"{name} is an import path. Give it as a `plugin` in a train stage's `losses`"
                )
        return losses

    @model_validator(mode="after")
    def _validate_loss_targets(self) -> Self:
        for name, modality in ("semantic", "2d"), ("spatial", "3d"):
            if name in self.losses and modality not in self.prediction.modalities:
                raise ValueError(f"losses.{name} needs prediction.targets to include {modality}")
        return self

    @model_validator(mode="after")
    def _validate_backbone_sizes(self) -> Self:
        backbone = self.backbone
        # A pretrained backbone has its sizes only after its files are read.
        has_sizes = backbone.is_random or (backbone.checksum and "vision" in backbone.model_fields_set)
        if backbone.is_qwen_vl and has_sizes:
            backbone.validate_qwen_sizes(self.grid)
        return self

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each term of equation 15, keyed by its module in `model/losses`."""
        prediction = self.prediction
        weights = {"navigation": 1.0}
        if "2d" in prediction.modalities:
            weights["semantic"] = prediction.gamma * prediction.alpha
        if "3d" in prediction.modalities:
            weights["spatial"] = prediction.gamma * prediction.beta
        return weights | self.losses

    def list_plugin_modules(self) -> list[str]:
        """Return the modules that define the backbone's family and the spatial encoder."""
        return [
            BACKBONES.get_module_name(self.backbone.family),
            ENCODERS.get_module_name(self.spatial.encoder),
        ]

    def split_windows(self, turn_count: int) -> list[range]:
        """Return the turn indices of each window of a trajectory with `turn_count` turns."""
        return [
            range(start, min(start + self.window, turn_count)) for start in range(0, turn_count, self.window)
        ]

    def count_windows(self, turn_count: Any) -> Any:
        """Return the number of windows for `turn_count`, which is an integer or an array of them."""
        return -(-turn_count // self.window)

    def select_keyframes(self, turn: int) -> list[int]:
        """Return the evenly spaced earlier turns that are the keyframes of a window starting at `turn`."""
        count = min(self.keyframes, turn)
        return [index * turn // count for index in range(count)]

    @property
    def tokens_per_keyframe(self) -> int:
        """Number of language model tokens that represent one keyframe."""
        return 1 if self.keyframe_tokens == "one" else self.grid**2

    def get_teacher_identity(self) -> dict[str, Any]:
        """Return every setting on which the teachers' latents depend."""
        backbone_identity = [self.backbone.family, self.backbone.checksum]
        if self.backbone.is_qwen_vl:
            backbone_identity.append(self.backbone.settings.get_fingerprint_fields())
        return {
            "version": LATENTS_VERSION,
            "backbone": backbone_identity,
            "vision": self.backbone.vision.get_fingerprint_fields(),
            "spatial": self.spatial.get_fingerprint_fields(),
            "grid": self.grid,
            "precision": self.precision,
            "seed": self.seed if self.backbone.is_random or self.spatial.is_random else None,
        }

    def hash_teacher_identity(self) -> str:
        """Return the hash of the teacher identity, which names the teacher cache's directory."""
        return hash_json(self.get_teacher_identity())
