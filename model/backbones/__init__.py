"""Families of video language models. Each module here defines one, as `FAMILY`, and so can a plugin."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import AutoConfig

from model.config import LanguageSizes, ModelConfig, VisionSizes
from model.plugin_kinds import BACKBONES
from model.preprocess import Filter
from prospect.errors import InputError
from prospect.settings import Settings

Json = dict[str, Any]

LINEAR_ATTENTION_PREFIXES = "qwen3_5", "qwen3_next"
"""Prefixes of the model types that have linear attention even if their `config.json` omits `layer_types`."""


@dataclass(frozen=True)
class Layout:
    """The architecture and tensor names that a backbone's `config.json` describes."""

    text: Json
    """The language model's configuration."""
    vision: Json | None
    """The vision encoder's configuration, or None if the file has none and the recipe's sizes apply."""
    grid: Callable[[int], int]
    """Maps the side of a frame's patch grid to the side of its token grid."""
    names: Mapping[str, str]
    """Maps each prefix of the policy's parameter names to the prefix used in the files."""
    unused: tuple[str, ...] = ()
    """Prefixes of stored tensors that the policy does not use."""

    def get_stored_name(self, name: str) -> str | None:
        """Return the stored name of the policy's parameter `name`, or None if it is not pretrained."""
        for prefix, stored_prefix in self.names.items():
            if name.startswith(prefix):
                return stored_prefix + name.removeprefix(prefix)
        return None


@dataclass(frozen=True)
class Family:
    """The code and defaults that differ between families of backbones."""

    layout: Callable[[Json], Layout | None]
    """Parses a `config.json`. Returns None if it belongs to another family."""
    projector: Callable[[ModelConfig], nn.Module]
    """Builds a module from [frames, patches, vision width] to [frames, grid x grid, language width]."""
    prompt: Json
    """The family's defaults for `model.prompt`."""
    resampling: Filter
    final_norm: bool
    """Whether SigLIP's `post_layernorm` applies."""
    settings_class: type[Settings] | None = None
    """The class of `model.backbone.settings`, which `projector` reads."""
    tower: Callable[[ModelConfig], nn.Module] | None = None
    """Builds a vision encoder to use in place of SigLIP, whose parameters' names start with `vision.tower.`.

    It maps [frames, 3, size, size] in [-1, 1] to [frames, patches, vision width], with row-major patches.
    Training sets its attribute `use_checkpointing` to request activation checkpointing.
    """
    read_sizes: Callable[[Layout, Json, int], Json] | None = None
    """Maps a layout, `preprocessor_config.json` and `model.grid` to the fields of `model.backbone`.

    Those are `vision`, `language` and any `settings`. By default the layout has SigLIP's configuration.
    """
    rotary_embedding: Callable[[ModelConfig], nn.Module] | None = None
    """Builds a module that replaces the language model's `rotary_emb`."""


def load_family(name: str) -> Family:
    """Return the family `name`: a module of this package, an entry point or an import path."""
    return BACKBONES.load(name)


def require_config_values(config: Mapping[str, Any], **supported: object) -> None:
    """Raise `InputError` if `config` differs from `supported`.

    Such a variant would load without error and compute different outputs.
    """
    for key, value in supported.items():
        actual = config.get(key)
        if actual not in (None, value):
            raise InputError(
                f"The backbone's config.json has {key} = {actual!r}, and only {value!r} is supported."
            )


def reject_linear_attention(config: Json, source: str) -> None:
    """Raise `InputError` if `config`, the `config.json` of `source`, has linear attention layers.

    Their recurrent state ignores the attention mask, so branches and packed samples would affect each other.
    """
    model_type = str(config.get("model_type"))
    layer_types = (config.get("text_config") or config).get("layer_types") or []
    if "linear_attention" in layer_types or model_type.startswith(LINEAR_ATTENTION_PREFIXES):
        raise InputError(
            f"{source} is a {model_type!r} model with linear attention layers (linear_attention), which "
            "cannot apply a tree attention mask. Use a backbone with full attention only, such as Qwen3-VL."
        )


def read_language_sizes(text_config: Json) -> Json:
    """Return the `LanguageSizes` fields of `text_config`, with transformers' defaults for omitted ones."""
    full_config = AutoConfig.for_model(**text_config).to_dict()
    full_config |= full_config["rope_parameters"]
    require_config_values(full_config, hidden_act="silu", rope_type="default", use_sliding_window=False)
    if full_config.get("head_dim") in (
        None,
        full_config["hidden_size"] // full_config["num_attention_heads"],
    ):
        full_config["head_dim"] = None
    return {field: full_config[field] for field in LanguageSizes.model_fields}


def read_vision_sizes(vision_config: Json) -> Json:
    """Return the `VisionSizes` fields of `vision_config`, with transformers' defaults for omitted ones."""
    full_config = AutoConfig.for_model(**vision_config).to_dict()
    require_config_values(full_config, hidden_act="gelu_pytorch_tanh")
    return {field: full_config[field] for field in VisionSizes.model_fields}
