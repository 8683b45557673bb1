"""The directory formats that an `import` stage reads.

Each module here has `read(directory, embodiment)`, which returns a `Listing`, or None if the directory has
another format. Modules are tried in descending order of their optional `PRIORITY`, which is 0 by default and
negative in the built-in ones. A format from another package is such a module, such a function or a `Format`,
and is used only if the stage's `format` names it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from infra.storage.listing_cache import ListingCache
from pipelines.config.stages.importing import FORMATS
from prospect.actions import CHUNK_LENGTH, Action, Chunk
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.plugins import load_plugins
from prospect.settings import Settings


@dataclass(frozen=True)
class Entry:
    """One trajectory to import."""

    id: str
    video: str
    """The trajectory's name in error messages."""
    instructions: list[str]
    """If empty, the instruction is that of the episode with this `id` in the stage's `episodes`."""
    actions: bytes
    """The action codes from the first frame on, including the final STOP. A frame precedes each action."""
    found: int
    """The number of frames in the trajectory's directory."""
    files: list[str]
    """The paths of the frames that `select_frame_indices` selects. Empty if the frame count is wrong."""

    @property
    def chunks(self) -> list[Chunk]:
        """The actions, split into one chunk for each turn."""
        starts = range(0, len(self.actions), CHUNK_LENGTH)
        return [tuple(map(Action, self.actions[start : start + CHUNK_LENGTH])) for start in starts]


@dataclass(frozen=True)
class Listing:
    """The trajectories that a format found in a directory."""

    entries: Sequence[Entry]
    checksum: str
    """The checksum of the files that describe `entries`. The frames are fingerprinted separately."""
    unfinished: int = 0
    """The number of trajectories that were skipped because they do not end in STOP."""
    listing_cache: ListingCache = field(default_factory=ListingCache)
    """Gives the versions of the entries' `files`. Pass the one that found them, so S3 is listed once."""
    unsuccessful: int = 0
    """The number of trajectories that end in STOP and were skipped because they are not marked successful."""


@dataclass(frozen=True)
class Format:
    """A format that has settings."""

    read: Callable[..., Listing | None]
    """Takes the directory, the embodiment and, if there is a `settings_class`, an instance of it."""
    settings_class: type[Settings] | None = None
    """The class of the stage's `format_settings`."""


def select_frame_indices(action_count: int) -> list[int]:
    """Return the indices of the frames to store: the first of each turn, and then the frame at STOP."""
    return [*range(0, action_count, CHUNK_LENGTH), action_count - 1]


def find_listing(directory: Path, embodiment: Embodiment) -> Listing | None:
    """Read `directory` in the first format that recognises it. Returns None if none does."""
    modules = load_plugins(__name__)
    for name in sorted(modules, key=lambda name: -getattr(modules[name], "PRIORITY", 0)):
        listing = _call_format(name, directory, embodiment, FORMATS.parse_settings(name, None))
        if listing:
            return listing
    return None


def read_folder(directory: Path, embodiment: Embodiment) -> Listing:
    """Like `find_listing`, but raises `InputError` if no format recognises `directory`."""
    listing = find_listing(directory, embodiment)
    if listing:
        return listing
    raise InputError(
        f"{directory}/annotations.json does not exist, and no other annotation file, session or JanusVLN "
        "frame is there. Check `folder`, and set `annotations` if the annotation file is elsewhere."
    )


def read_format(name: str, directory: Path, embodiment: Embodiment, settings: Settings | None) -> Listing:
    """Read `directory` in the format `name` with its `settings`. Raises `InputError` if it has another."""
    if not directory.is_dir():
        raise InputError(f"`folder` is {directory}, which is not a directory. Check the path.")
    listing = _call_format(name, directory, embodiment, settings)
    if listing is None:
        raise InputError(f"{directory} is not in the format {name}. Check `folder` and `format`.")
    return listing


def _call_format(
    name: str, directory: Path, embodiment: Embodiment, settings: Settings | None
) -> Listing | None:
    plugin = FORMATS.load(name)
    read = getattr(plugin, "read", plugin)
    if isinstance(plugin, type) or not callable(read):
        raise InputError(f"The format {name} must be a `Format`, a function, or a module that has `read`.")
    listing = read(directory, embodiment) if settings is None else read(directory, embodiment, settings)
    if listing and not isinstance(listing, Listing):
        raise InputError(f"The format {name} must return a Listing or None, not a {type(listing).__name__}.")
    return listing or None
