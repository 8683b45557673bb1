"""The base class of all settings, and the hashes that identify them."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, model_validator

EXCLUDE_FROM_FINGERPRINT = object()
"""Annotates a field that stays out of fingerprints: a worker count, or a path whose content is hashed."""
FINGERPRINT_IF_NON_DEFAULT = object()
"""Annotates a field that stays out of fingerprints at its default, so that older outputs keep theirs."""


class Settings(BaseModel):
    """An immutable, validated group of settings. Unknown fields are rejected."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_booleans(cls, values: Any) -> Any:
        """pydantic converts `true` to 1, so `export_every: true` would export after every step."""
        if not isinstance(values, dict):
            return values
        for name, value in values.items():
            field = cls.model_fields.get(name) if isinstance(value, bool) else None
            if field and bool not in (field.annotation, *get_args(field.annotation)):
                raise ValueError(f"{name} is not a boolean setting, but its value is {value}")
        return values

    def get_fingerprint_fields(self, include_defaults: bool = False) -> dict[str, Any]:
        """Return the fields that affect a result, as JSON values.

        `include_defaults` also returns the `FINGERPRINT_IF_NON_DEFAULT` fields that have their default.
        """
        json_values = self.model_dump(mode="json")
        fields: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if EXCLUDE_FROM_FINGERPRINT in field.metadata:
                continue
            if (
                FINGERPRINT_IF_NON_DEFAULT in field.metadata
                and value == field.default
                and not include_defaults
            ):
                continue
            if isinstance(value, Settings):
                fields[name] = value.get_fingerprint_fields(include_defaults)
            else:
                fields[name] = json_values.get(name)  # `exclude_if` may omit None.
        return fields

    def copy_with_overrides(self, changes: dict[str, Any]) -> Self:
        """Return a validated copy with `changes` applied, as by `merge_mappings`."""
        return self.model_validate(merge_mappings(self.model_dump(exclude_unset=True), changes))

    def find_conflicts(self, other: "Settings") -> list[str]:
        """Describe each field that was given explicitly here and has another value in `other`."""
        explicit_values = self.model_dump(mode="json", exclude_unset=True)
        stored_values = other.get_fingerprint_fields(include_defaults=True)
        conflicts = []
        for name, value in explicit_values.items():
            if name not in stored_values:
                continue
            field_value = getattr(self, name)
            other_value = getattr(other, name)
            if isinstance(field_value, Settings) and isinstance(other_value, Settings):
                conflicts += [f"{name}.{conflict}" for conflict in field_value.find_conflicts(other_value)]
            else:
                conflicts += _describe_differences(name, value, stored_values[name])
        return conflicts


def _describe_differences(name: str, value: Any, stored_value: Any) -> list[str]:
    """Compares mappings key by key. A key that only one of them has is a difference too."""
    if isinstance(value, dict) and isinstance(stored_value, dict):
        return [
            difference
            for key in value | stored_value
            for difference in _describe_differences(f"{name}.{key}", value.get(key), stored_value.get(key))
        ]
    return [] if value == stored_value else [f"{name} is {value!r}, not {stored_value!r}"]


def merge_mappings(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` recursively updated with `changes`. A value of None removes its key."""
    merged = dict(base)
    for key, value in changes.items():
        nested_base = merged[key] if isinstance(merged.get(key), dict) else {}
        merged[key] = merge_mappings(nested_base, value) if isinstance(value, dict) else value
    return {key: value for key, value in merged.items() if value is not None}


def flatten_mapping(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of the nested dictionary `values`, with dotted keys that start with `prefix`."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def hash_json(*values: Any) -> str:
    """Return a 24-digit hexadecimal hash of the JSON `values`, which is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def derive_seed(*values: Any) -> int:
    """Return a 60-bit random seed that the JSON `values` determine."""
    return int(hash_json(*values)[:15], 16)
