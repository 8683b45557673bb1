"""Rejects the settings of a spatial encoder that a recipe does not select."""

import functools
from typing import Any

from model.config import Cut3rConfig, SpatialConfig, WeightsConfig
from model.vggt_config import VggtSizes
from pipelines.config.loader import PACKAGED_RECIPES, read_fields
from prospect.errors import InputError, format_bullets

VGGT_ENCODERS = "vggt", "infinite_vggt"
SHARED_FIELDS = {*WeightsConfig.model_fields, "restart_every"}
"""The fields of `Cut3rConfig` that apply to every encoder."""


def reject_ignored_settings(spatial: SpatialConfig) -> None:
    """Raise `InputError` if `spatial` changes a setting that only another encoder reads.

    CUT3R's settings may have the values of a packaged recipe, since variants that change the encoder inherit
    them. A plugin without a settings class may read any setting.
    """
    if spatial.encoder not in ("cut3r", *VGGT_ENCODERS) and spatial.settings is None:
        return
    ignored_names = []
    if spatial.encoder not in VGGT_ENCODERS:
        defaults = VggtSizes()
        ignored_names += [f"vggt.{name}" for name, value in spatial.vggt if value != getattr(defaults, name)]
    if spatial.encoder != "cut3r":
        ignored_names += [
            name
            for name in Cut3rConfig.model_fields
            if name not in SHARED_FIELDS and getattr(spatial, name) not in _list_inherited_values(name)
        ]
    if ignored_names:
        raise InputError(
            f"These settings have no effect, because model.spatial.encoder is {spatial.encoder}. Remove "
            "them, or move them to the entry of `variants` that selects their encoder:"
            + format_bullets(f"model.spatial.{name}" for name in ignored_names)
        )


def _list_inherited_values(name: str) -> list[Any]:
    default = Cut3rConfig.model_fields[name].default
    return [default, *(fields.get(name, default) for fields in _read_packaged_settings())]


@functools.cache
def _read_packaged_settings() -> list[dict[str, Any]]:
    return [read_fields(name)["model"]["spatial"] for name in PACKAGED_RECIPES]
