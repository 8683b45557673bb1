"""Converts between the configuration files of Qwen2.5-VL or Qwen3-VL and the model's settings."""

import copy

from transformers import AutoConfig

from model.backbones import Json, Layout, read_language_sizes, require_config_values
from model.backbones.qwen2_5_vl.tower import TEMPORAL_PATCH_SIZE
from model.config import ModelConfig
from model.qwen_config import MERGE_SIZE, QwenVlSettings

IMAGE_TEMPLATE = "<|vision_start|>{frame}<|vision_end|>"
PROMPT = {
    "observation": f"{IMAGE_TEMPLATE}<|im_end|>\n<|im_start|>assistant\n",
    "keyframe": IMAGE_TEMPLATE,
    "chat_frame": IMAGE_TEMPLATE,
    "question": "{question}<|im_end|>\n<|im_start|>assistant\n",
}
VISION_ROPE_THETA = 10000.0


def build_layout(config: Json, names: dict[str, str], language_type: str, vision_activation: str) -> Layout:
    """Return the layout of `config`, whose decoder has the weights of a plain `language_type` model."""
    full_config = AutoConfig.for_model(**copy.deepcopy(config))  # It also nests a flat text configuration.
    vision = full_config.vision_config.to_dict()
    require_config_values(
        vision | vision["rope_parameters"],
        hidden_act=vision_activation,
        in_channels=3,
        spatial_merge_size=MERGE_SIZE,
        temporal_patch_size=TEMPORAL_PATCH_SIZE,
        rope_theta=VISION_ROPE_THETA,
    )
    text = full_config.text_config.to_dict() | {"model_type": language_type}
    return Layout(text, vision, lambda side: side // MERGE_SIZE, names)


def read_sizes(settings_class: type[QwenVlSettings], layout: Layout, preprocessor: Json, grid: int) -> Json:
    """Return `vision`, `language` and `settings` of `model.backbone`, for `grid` x `grid` tokens."""
    vision = layout.vision or {}
    rope = layout.text["rope_parameters"]
    require_config_values(rope, rope_type="default")
    plain_rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    stored_values = vision | rope | preprocessor
    return {
        "vision": {
            "hidden_size": vision["hidden_size"],
            "intermediate_size": vision["intermediate_size"],
            "num_hidden_layers": vision["depth"],
            "num_attention_heads": vision["num_heads"],
            "patch_size": vision["patch_size"],
            "image_size": grid * MERGE_SIZE * vision["patch_size"],
            "layer_norm_eps": 1e-6,
        },
        "language": read_language_sizes(layout.text | {"rope_parameters": plain_rope}),
        "settings": {
            name: stored_values.get(name, field.default)
            for name, field in settings_class.model_fields.items()
        },
    }


def get_vision_fields(config: ModelConfig) -> Json:
    """Return the fields of transformers' vision configuration that its MLPs, mergers and rotary read."""
    sizes = config.backbone.vision
    return {
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.intermediate_size,
        "num_heads": sizes.num_attention_heads,
        "out_hidden_size": config.backbone.language.hidden_size,
    }


def get_rotary_fields(config: ModelConfig) -> Json:
    """Return the fields of transformers' text configuration that its rotary embedding reads."""
    sizes = config.backbone.language
    sections = list(config.backbone.settings.mrope_section)
    return {
        "head_dim": sizes.head_size,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": sizes.rope_theta,
            "mrope_section": sections,
        },
    }
