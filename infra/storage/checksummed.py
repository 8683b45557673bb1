"""Small files that no manifest covers. Their checksum is in their name: `NAME.sha-DIGITS.SUFFIX`."""

import hashlib
import re
from pathlib import Path

from infra.storage.files import write_bytes
from prospect.errors import CorruptFileError


def write_checksummed_file(path: Path, content: bytes) -> Path:
    """Write `content` to `path` with the checksum inserted before the suffix, and return that path."""
    checksummed_path = path.with_name(f"{path.stem}.sha-{_compute_checksum(content)}{path.suffix}")
    write_bytes(checksummed_path, content)
    return checksummed_path


def read_checksummed_file(path: Path) -> bytes:
    """Return the content of `path`. Raises `CorruptFileError` if a checksum in its name does not match."""
    content = path.read_bytes()
    match = re.search(r"\.sha-(\w+)\.\w+$", path.name)
    if match and match[1] != _compute_checksum(content):
        raise CorruptFileError(path, "its checksum differs")
    return content


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
