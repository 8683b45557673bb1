"""Errors whose message is written for the user: it names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class ProspectError(Exception):
    """A job failed."""

    exit_code = 1
    stage: str | None = None
    """Name of the recipe stage in which the error occurred."""
    variant: str | None = None
    """The variant of the recipe that was running."""
    log: str | None = None
    """The path of the log that has the stage's output."""

    def format_with_location(self) -> str:
        """Return the message with the variant, the stage and the log, as far as they are known."""
        parts = self.variant and f"variant {self.variant}", self.stage and f"in stage {self.stage}"
        location = ", ".join(filter(None, parts))
        message = f"{location}: {self}" if location else str(self)
        return f"{message}\nLog: {self.log}" if self.log else message


class InputError(ProspectError):
    """A recipe, an input file or the installation is invalid."""

    exit_code = 2


class StorageError(ProspectError):
    """Storage is full or unavailable. Once it recovers, the same command resumes."""


class CorruptFileError(ProspectError):
    """The stored file at `path` differs from what was written. `cause` says how."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))
        self.path = path

    def __str__(self) -> str:
        return "{} is corrupt ({}).".format(*self.args)


def format_bullets(items: Iterable[object], limit: int = 20) -> str:
    """Return up to `limit` of `items` as a bulleted list to append to a message, with a count of the rest."""
    lines = [f"\n  - {item}" for item in items]
    if len(lines) > limit:
        lines[limit:] = [f"\n  and {len(lines) - limit:,} more"]
    return "".join(lines)


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the one of `valid_names` closest to `name`, or else lists them all."""
    valid_names = list(valid_names)
    nearest = difflib.get_close_matches(name, valid_names, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(valid_names)}."
