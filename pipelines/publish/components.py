"""The third-party weights and data that went into a checkpoint, and their licences."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Literal

from pydantic import BaseModel, ConfigDict

from infra.registries.hub import HUB_ID_PATTERN, HubModel
from infra.storage.paths import resolve_path
from model.config import BackboneConfig, ModelConfig
from pipelines.config.loader import parse_yaml
from prospect.errors import InputError, ProspectError, suggest_name
from prospect.files import read_text

NO_LICENCE_NEEDED = "no third-party content"
ENCODER_RELEASES = {
    "cut3r": ("CUT3R", "CC BY-NC-SA 4.0 (non-commercial)"),
    "vggt": ("VGGT-1B", "CC BY-NC 4.0 (non-commercial)"),
    "infinite_vggt": ("StreamVGGT", "CC BY-NC-SA 4.0 (non-commercial)"),
}
"""The name and the licence of each built-in spatial encoder's released weights."""


class Component(BaseModel):
    """One row of a model card's table of licences."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["checkpoint", "earlier checkpoint", "backbone", "spatial encoder", "training data"]
    name: str
    """The name by which `--licence` selects it."""
    description: str
    licence: str | None = None
    """None if it is unknown."""


class Licences(BaseModel):
    """The content of `licences.json`."""

    format: Literal[1] = 1
    components: list[Component]


def describe_weights(model: ModelConfig, inherited: Sequence[Component]) -> list[Component]:
    """Return the components of the weights of `model`. Those in `inherited` take precedence if licensed."""
    known = {component.kind: component for component in inherited if component.licence}
    trained_weights = Component(kind="checkpoint", name="checkpoint", description="The trained weights")
    return [
        known.get("checkpoint") or trained_weights,
        known.get("backbone") or _describe_backbone(model.backbone),
        known.get("spatial encoder") or _describe_spatial_encoder(model),
    ]


def assign_licences(components: Sequence[Component], licences: Mapping[str, str]) -> list[Component]:
    """Return `components` with the user's `licences`, by name. Raises `InputError` for an unknown name."""
    names = dict.fromkeys(component.name for component in components)
    for name in licences:
        if name not in names:
            raise InputError(f"--licence: the checkpoint has no part {name!r}. {suggest_name(name, names)}")
    return [
        component.model_copy(update={"licence": licences.get(component.name, component.licence)})
        for component in components
    ]


def find_hub_backbone(backbone: BackboneConfig) -> HubModel | None:
    """Return the repository of the backbone's pretrained weights, or None if they are not from the hub."""
    match = HUB_ID_PATTERN.fullmatch(backbone.weights)
    return HubModel(match[1], match[2]) if match and not Path(match[1]).parent.is_dir() else None


def _describe_backbone(backbone: BackboneConfig) -> Component:
    if backbone.is_random:
        return Component(
            kind="backbone", name="backbone", description="Randomly initialised", licence=NO_LICENCE_NEEDED
        )
    hub_model = find_hub_backbone(backbone)
    licence = None
    with suppress(ProspectError):
        path = resolve_path(backbone.weights) / "README.md"
        licence = _parse_licence(hub_model.read_model_card() if hub_model else read_text(path))
    source = backbone.weights if hub_model else PurePath(backbone.weights).name
    return Component(kind="backbone", name="backbone", description=f"Derived from {source}", licence=licence)


def _parse_licence(model_card: str) -> str | None:
    """Return the licence in the YAML header of `model_card`, or None if it names none."""
    match = re.match(r"\s*---\r?\n(.*?)\n---", model_card, re.DOTALL)
    header = parse_yaml(match[1], "README.md") if match else None
    if not isinstance(header, dict):
        return None
    licence = header.get("license_name") or header.get("license")
    if isinstance(licence, list):
        licence = ", ".join(map(str, licence))
    return None if licence in (None, "other", "unknown") else str(licence)


def _describe_spatial_encoder(model: ModelConfig) -> Component:
    spatial = model.spatial
    licence: str | None
    if spatial.is_random:
        description, licence = "Randomly initialised", NO_LICENCE_NEEDED
    else:
        release, licence = ENCODER_RELEASES.get(spatial.encoder, (spatial.encoder, None))
        use = "not included, but may have been a teacher" if model.fusion.form == "none" else "included"
        description = f"{release} ({PurePath(spatial.weights).name}), {use}"
    return Component(kind="spatial encoder", name="spatial", description=description, licence=licence)
