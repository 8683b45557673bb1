"""Enumerates the fields of a recipe, and derives a different valid value for each."""

import functools
import types
import typing
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from prospect.settings import Settings

CHANGED_VALUES = {
    "BackboneConfig.family": "smolvlm",
    "LanguageSizes.num_key_value_heads": 2,
    "SpatialConfig.encoder": "vggt",
    "ModelConfig.losses": {"spatial": 5.0},
    "Prompt.first_observation": "First: {frame}",
    "Prompt.actions": ["END", "F", "L", "R"],
    "VggtSizes.frame_width": 252,
    "VggtSizes.patch_size": 7,
    "Import.format": "streamvln",
    "Optimization.zero": 3,
    "ReinforcementLearning.rewards": {"spl": 1.0},
    "Train.losses": {"spatial": 5.0},
    "Validation.metric": "sr",
    "ExpertSettings.recovery_radius": 2.0,
    "Questions.sources": ["first"],
    "Report.video_episodes": [1],
    "Evaluate.policy": "forward",
    "EvaluateMany.policies": ["forward"],
    "EvaluateMany.lighting": ["night"],
    "EpisodeFiles.languages": ["en"],
    "Recipe.variants": {"mine": ["seed=1"]},
}
"""For the fields whose type and current value do not determine one."""


class SettingField(NamedTuple):
    path: str
    """The dotted key of an override."""
    owner: type[Settings]
    name: str

    @property
    def label(self):
        """`CLASS.FIELD`, with the base class that first declares the field."""
        owners = [cls for cls in self.owner.__mro__ if self.name in getattr(cls, "model_fields", ())]
        return f"{owners[-1].__name__}.{self.name}"


def list_types(annotation):
    """The alternatives of `annotation`, without `Annotated` and None."""
    if get_origin(annotation) is Annotated:
        return list_types(get_args(annotation)[0])
    if get_origin(annotation) in (typing.Union, types.UnionType):
        return [member for argument in get_args(annotation) for member in list_types(argument)]
    return [] if annotation is types.NoneType else [annotation]


def list_settings_classes(annotation):
    """The `Settings` classes that a field of type `annotation` holds, directly or as a mapping's values."""
    members = list_types(annotation)
    if get_origin(members[0]) is dict:
        return list_settings_classes(get_args(members[0])[1])
    return [member for member in members if isinstance(member, type) and issubclass(member, Settings)]


def iterate_fields(owner, prefix=""):
    """Every leaf under `owner`. An entry of `data` is named `episodes`, and a stage is named as its kind."""
    for name, field in owner.model_fields.items():
        if field.annotation is Any:  # A plugin's settings, which tests/test_plugins.py covers.
            continue
        # The fields of a loss or reward term are valid only together.
        classes = [] if name in ("losses", "rewards") else list_settings_classes(field.annotation)
        if not classes and name != "kind":
            yield SettingField(prefix + name, owner, name)
        for cls in classes:
            path = prefix + name
            if "kind" in cls.model_fields:
                path += "." + get_args(cls.model_fields["kind"].annotation)[0]
            elif get_origin(field.annotation) is dict:
                path += ".episodes"
            yield from iterate_fields(cls, f"{path}.")


def get_changed_value(field, recipe):
    """A valid value of `field` other than the one that it has in `recipe`."""
    if field.label in CHANGED_VALUES:
        return CHANGED_VALUES[field.label]
    info = field.owner.model_fields[field.name]
    parent = functools.reduce(lambda node, key: node[key], field.path.split(".")[:-1], recipe.model_dump())
    value = parent[field.name] if parent else info.default
    value_type = list_types(info.annotation)[0]
    if get_origin(value_type) is Literal:
        return next(choice for choice in get_args(value_type) if choice != value)
    if value_type is bool:
        return not value
    if value_type is int:
        return 2 * (value or 1)
    if value_type is float:
        return (value or 1) / 2
    assert value_type is str, f"Add a value for {field.label} to CHANGED_VALUES."
    return f"{value or ''}x"
