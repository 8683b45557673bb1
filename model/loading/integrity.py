"""Verifies a checkpoint's files against their stored checksums. It needs no torch."""

from pathlib import Path

from pydantic import BaseModel

from model.card import CARD_FILE, CHECKPOINT_FILES, read_stored_card
from prospect.errors import InputError
from prospect.files import hash_file, read_json, reject_lfs_pointer

MANIFEST_FILE = "manifest.json"
CHECKSUMMED_FILES = tuple(name for name in CHECKPOINT_FILES if name != CARD_FILE)
"""Users may edit `prospect.json`, so it is validated and not checksummed."""


class ManifestChecksums(BaseModel):
    """The field of a stage's manifest that verification reads."""

    files: dict[str, str]


def compute_checksums(checkpoint_directory: Path) -> dict[str, str]:
    """Return the SHA-256 of each of `CHECKSUMMED_FILES`, by name."""
    return {name: hash_file(checkpoint_directory / name) for name in CHECKSUMMED_FILES}


def read_expected_checksums(checkpoint_directory: Path) -> dict[str, str]:
    """Return the checksums in `manifest.json`, or else in `prospect.json`, by file name.

    The result is empty for a checkpoint from 0.4.0 or earlier that has no manifest.
    """
    checksums = read_stored_card(checkpoint_directory).checksums
    manifest_path = checkpoint_directory / MANIFEST_FILE
    if manifest_path.is_file():
        checksums = checksums | read_json(manifest_path, ManifestChecksums).files
    return {name: checksums[name] for name in CHECKSUMMED_FILES if name in checksums}


def verify_checkpoint(checkpoint_directory: Path) -> None:
    """Raise `InputError`, naming the file, if one differs from its stored checksum.

    `predictors.safetensors` may be absent. A process hashes each version of a file once.
    """
    for name, expected_checksum in read_expected_checksums(checkpoint_directory).items():
        path = checkpoint_directory / name
        if not path.is_file():
            continue
        reject_lfs_pointer(path)
        if hash_file(path) != expected_checksum:
            raise InputError(
                f"{path} is corrupt: its SHA-256 differs from the checksum stored with the checkpoint. "
                "Restore the file, or copy the checkpoint again."
            )
