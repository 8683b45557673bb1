"""Tells a stage's outputs apart by their dates and the settings that differ."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypedDict

from infra.storage.prefetching import map_io
from pipelines.core.manifest import MANIFEST_FILE, Manifest
from prospect.errors import InputError, format_bullets
from prospect.files import read_json
from prospect.settings import flatten_mapping

DIGEST_PATTERN = re.compile(r"\b([0-9a-f]{8})(?:[0-9a-f]{16}|[0-9a-f]{56})\b")
"""Matches a checksum among the fingerprint inputs. Its group is the prefix that is displayed."""
MAX_DISPLAYED_SETTINGS = 8


class OutputDescription(TypedDict):
    """One of a stage's outputs."""

    directory: str
    finished_at: str | None
    """An ISO 8601 time, or None without a readable manifest."""
    settings: dict[str, Any]
    """The values that differ between the stage's outputs, by dotted key. None means unset."""


def describe_outputs(directories: Sequence[Path]) -> list[OutputDescription]:
    """Read the manifests in `directories`, and describe those outputs, oldest first."""
    manifests = map_io(_read_dated_manifest, directories, *directories[:1])
    return describe_manifests(dict(zip(directories, manifests, strict=True)))


def describe_manifests(manifests: Mapping[Path, Manifest | None]) -> list[OutputDescription]:
    """Describe the outputs that have `manifests`, by directory, oldest first."""
    settings = {path: _flatten_settings(manifest) for path, manifest in manifests.items() if manifest}
    all_keys = dict.fromkeys(key for values in settings.values() for key in values)
    baseline = next(iter(settings.values()), {})
    keys = [
        key for key in all_keys if any(values.get(key) != baseline.get(key) for values in settings.values())
    ]
    descriptions = [
        OutputDescription(
            directory=str(path),
            finished_at=format_iso_time(manifest.finished_at if manifest else None),
            settings={key: settings[path].get(key) for key in keys} if manifest else {},
        )
        for path, manifest in manifests.items()
    ]
    return sorted(descriptions, key=lambda entry: (not entry["finished_at"], entry["finished_at"] or ""))


def format_outputs(directories: Sequence[Path]) -> str:
    """Return a bulleted list of the outputs in `directories`, newest first, to append to a message."""
    descriptions = reversed(describe_outputs(directories))
    return format_bullets(f"{entry['directory']}  {format_description(entry)}" for entry in descriptions)


def format_description(description: OutputDescription) -> str:
    """Return the local date and the differing settings of an output, as one line."""
    if not description["finished_at"]:
        return "unfinished, or its manifest is unreadable"
    settings = [f"{key}={format_value(value)}" for key, value in description["settings"].items()]
    if len(settings) > MAX_DISPLAYED_SETTINGS:
        settings[MAX_DISPLAYED_SETTINGS:] = [f"and {len(settings) - MAX_DISPLAYED_SETTINGS} more"]
    return "  ".join([format_local_time(description["finished_at"]), *settings])


def format_value(value: Any) -> str:
    """Return a setting's JSON `value` on one line, with its checksums shortened."""
    is_plain_text = isinstance(value, str) and re.fullmatch(r"[\w./:@-]+", value)
    return DIGEST_PATTERN.sub(r"\1", value if is_plain_text else json.dumps(value))


def format_iso_time(time: datetime | None) -> str | None:
    """Return `time` in UTC as ISO 8601 text, whose order is chronological, or None for None."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds") if time else None


def format_local_time(iso_time: str) -> str:
    """Return `iso_time` in this machine's time zone."""
    return f"{datetime.fromisoformat(iso_time).astimezone():%Y-%m-%d %H:%M:%S}"


def _flatten_settings(manifest: Manifest) -> dict[str, Any]:
    return dict(flatten_mapping(manifest.made_from)) | {"source": manifest.source}


def _read_dated_manifest(directory: Path) -> Manifest | None:
    path = directory / MANIFEST_FILE
    with suppress(InputError):
        manifest: Manifest = read_json(path, Manifest)
        manifest.finished_at = manifest.finished_at or datetime.fromtimestamp(path.stat().st_mtime, UTC)
        return manifest
    return None
