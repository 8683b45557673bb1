"""The extension points that a model's settings name. This module does not import torch."""

from typing import Any

from pydantic import ValidationInfo

from model.qwen_config import QWEN_SETTINGS_CLASSES
from prospect.plugins import PluginKind

BACKBONES = PluginKind(
    "backbone family", "model.backbones", "prospect.backbones", "FAMILY", base="model.backbones:Family"
)
ENCODERS = PluginKind(
    "spatial encoder", "model.encoders", "prospect.encoders", "ENCODER", base="model.encoders:Encoder"
)
PACKAGED_NAMES = {
    BACKBONES: ("llava", "smolvlm", *QWEN_SETTINGS_CLASSES),
    ENCODERS: ("cut3r", "vggt", "infinite_vggt"),
}
"""Their settings classes, if any, are known here, so validation need not import them, and torch with them."""
WITHOUT_PLUGINS = "without_plugins"
"""The validation context in which plugins are neither looked up nor imported, and settings stay JSON."""


def validate_name(kind: PluginKind, name: str, info: ValidationInfo) -> str:
    """Return `name`. Raises `PluginError` if `kind` cannot load that plugin."""
    if info.context != WITHOUT_PLUGINS and name not in PACKAGED_NAMES[kind]:
        kind.load(name)
    return name


def parse_plugin_settings(kind: PluginKind, name: str | None, values: Any, info: ValidationInfo) -> Any:
    """Return `values` as the settings of the plugin `name`, which is None if it was invalid."""
    if name is None or info.context == WITHOUT_PLUGINS:
        return values
    if kind is BACKBONES and name in QWEN_SETTINGS_CLASSES:
        return QWEN_SETTINGS_CLASSES[name].model_validate(values or {})
    if name in PACKAGED_NAMES[kind] and not values:
        return None
    return kind.parse_settings(name, values)
