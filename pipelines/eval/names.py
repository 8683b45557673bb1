"""Short names for the paths that a user gives."""

import re
from collections.abc import Container, Sequence

from pipelines.config.stages.train import strip_best_suffix
from pipelines.core.checkpoints import is_remote_checkpoint

FINGERPRINT_PATTERN = re.compile(r"[0-9a-f]{12}(-[0-9a-f]{8})?(\.[0-9]+)?")


def shorten_paths(paths: Sequence[object]) -> list[str]:
    """Return the shortest suffixes of `paths` that are all distinct, without fingerprints if possible."""
    full_parts = [re.sub(r"\.jsonl?(\.gz)?$", "", str(path)).strip("/").split("/") for path in paths]
    readable_parts = [_drop_fingerprints(parts) or parts for parts in full_parts]
    for parts_by_path in readable_parts, full_parts:
        for part_count in range(1, 1 + max(map(len, parts_by_path))):
            names = ["/".join(parts[-part_count:]) for parts in parts_by_path]
            if len(set(names)) == len(names):
                return names
    return [f"{parts[-1]} {number}" for number, parts in enumerate(readable_parts, 1)]


def label_checkpoints(names: Sequence[str]) -> list[str]:
    """Return a distinct short label for each of the checkpoints `names`, which must be distinct.

    A hub or registry reference is kept whole, and a `best` checkpoint keeps the name of its stage.
    """
    paths = list(dict.fromkeys(strip_best_suffix(name) for name in names if not is_remote_checkpoint(name)))
    short_paths = dict(zip(paths, shorten_paths(paths), strict=True)) if paths else {}
    labels: list[str] = []
    for name in names:
        if is_remote_checkpoint(name):
            label = name.partition(":")[2].lstrip("/")
        else:
            path = strip_best_suffix(name)
            label = short_paths[path] + name.removeprefix(path)
        labels.append(make_unique_name(label, labels))
    return labels


def _drop_fingerprints(parts: Sequence[str]) -> list[str]:
    return [part for part in parts if not FINGERPRINT_PATTERN.fullmatch(part)]


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, with underscores appended until it is not in `used_names`."""
    return make_unique_name(f"{name}_", used_names) if name in used_names else name
