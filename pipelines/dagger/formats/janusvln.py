"""JanusVLN's R2R and RxR frames: `SPLIT/EPISODE_ID/step_0000_MOVE_FORWARD.png`, with no annotation file."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from infra.storage.lazy import spill_to_disk
from infra.storage.listing_cache import ListingCache
from pipelines.dagger.formats import Entry, Listing, select_frame_indices
from pipelines.data.frame_names import sort_frame_names
from prospect.actions import Action
from prospect.embodiment import Embodiment
from prospect.errors import InputError, format_bullets

PRIORITY = -3
PROBE_COUNT = 16
"""The number of entries of each directory that are examined to recognise the format."""
FRAME_NAME = re.compile(r"step_\d+_\w+\.(png|jpe?g)", re.IGNORECASE)
ACTIONS = {
    "STOP": Action.STOP,
    "MOVE_FORWARD": Action.FORWARD,
    "TURN_LEFT": Action.LEFT,
    "TURN_RIGHT": Action.RIGHT,
}


def read(root: Path, _: Embodiment) -> Listing | None:
    """List the trajectories in `root`, a split's directory or its parent. They have no instructions.

    Returns None if `root` has no frames in this format.
    """
    split_directory = _find_split_directory(root)
    if not split_directory:
        return None
    listing_cache = ListingCache(split_directory)
    names_hash = hashlib.sha256()
    unfinished_ids = []

    def read_entries() -> Iterator[Entry]:
        for episode_id in _list_children(split_directory):
            directory = f"{split_directory}/{episode_id}"
            names = _list_frame_names(directory, listing_cache)
            if not names:
                continue
            names_hash.update("/".join([episode_id, *names, ""]).encode())
            actions = _parse_actions(directory, names)
            if actions[-1] == Action.STOP:
                files = [f"{directory}/{names[index]}" for index in select_frame_indices(len(actions))]
                yield Entry(episode_id, episode_id, [], actions, len(names), files)
            else:
                unfinished_ids.append(episode_id)

    entries = spill_to_disk(read_entries())
    if not entries:
        raise InputError(
            f"No episode in {split_directory} ends with a STOP frame:{format_bullets(unfinished_ids)}"
        )
    return Listing(entries, names_hash.hexdigest(), len(unfinished_ids), listing_cache)


def _find_split_directory(root: Path) -> Path | None:
    def is_split(directory: Path) -> bool:
        names = _list_children(directory)[:PROBE_COUNT]
        return any(_list_frame_names(f"{directory}/{name}", ListingCache()) for name in names)

    if is_split(root):
        return root
    splits = [root / name for name in _list_children(root)[:PROBE_COUNT] if is_split(root / name)]
    if len(splits) > 1:
        raise InputError(
            f"{root} holds several splits, whose ids collide. Set `folder` to one:{format_bullets(splits)}"
        )
    return splits[0] if splits else None


def _list_children(directory: Path) -> list[str]:
    """Return the names in numeric order. A recursive `ListingCache` would not report subdirectories."""
    names = ListingCache().list_names(str(directory))
    return sorted((name for name in names if name[0] != "."), key=lambda name: (len(name), name))


def _list_frame_names(directory: str, listing_cache: ListingCache) -> list[str]:
    return sort_frame_names(filter(FRAME_NAME.fullmatch, listing_cache.list_names(directory)))


def _parse_actions(directory: str, names: list[str]) -> bytes:
    actions: list[Action] = []
    for expected_index, name in enumerate(names):
        _, index, action_name = name.rpartition(".")[0].upper().split("_", 2)
        if int(index) != expected_index:
            raise InputError(
                f"In {directory}, {name} should be step {expected_index}. A frame is missing or duplicated."
            )
        if action_name not in ACTIONS:
            raise InputError(f"The action of {directory}/{name} is not one of {', '.join(ACTIONS)}.")
        if actions[-1:] == [Action.STOP]:
            raise InputError(f"In {directory}, {name} follows a STOP.")
        actions.append(ACTIONS[action_name])
    return bytes(actions)
