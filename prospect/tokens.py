"""The token that clients authenticate with. It is never printed, nor an argument that `ps` would show."""

import os
import re
from pathlib import Path

from prospect.errors import InputError
from prospect.files import read_text

TOKEN_VARIABLE = "PROSPECT_TOKEN"
DEFAULT_FILE = "~/.config/prospect/token"


def get_token_path(file: str | None) -> Path | None:
    """Return `file` if given, else None if `TOKEN_VARIABLE` is set, else `DEFAULT_FILE`."""
    return None if not file and TOKEN_VARIABLE in os.environ else Path(file or DEFAULT_FILE).expanduser()


def read_token(file: str | None) -> tuple[str, str]:
    """Return the token that `get_token_path` selects, and its origin. Raises `InputError` if invalid."""
    path = get_token_path(file)
    if path and not path.exists():
        raise InputError(f"The token file {path} does not exist. Name another, or set {TOKEN_VARIABLE}.")
    token = (read_text(path) if path else os.environ[TOKEN_VARIABLE]).strip()
    origin = str(path or f"${TOKEN_VARIABLE}")
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise InputError(f"The token in {origin} must be at least 16 ASCII characters, without spaces.")
    return token, origin
