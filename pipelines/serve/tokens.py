"""Finds the server's token, and creates it on first use."""

import contextlib
import secrets
from pathlib import Path

from prospect.errors import InputError
from prospect.tokens import get_token_path, read_token


def find_token(file: str | None) -> tuple[str, str]:
    """Return the token and its origin: `file` if given, else `PROSPECT_TOKEN`, else the default file.

    A missing file is created with a random token and mode 0600. Raises `InputError` if the token is
    invalid.
    """
    path = get_token_path(file)
    if path:
        _create_token_file(path)
    return read_token(file)


def _create_token_file(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            path.touch(0o600, exist_ok=False)
            path.write_text(secrets.token_urlsafe(32) + "\n", encoding="ascii")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another --token-file.") from None
