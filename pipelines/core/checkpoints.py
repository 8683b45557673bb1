"""Locates a checkpoint from a path, or from a reference to the Hugging Face hub or MLflow's registry.

Only a prefix marks a reference, so a mistyped stage name or path never causes a network request.
"""

import shutil
from pathlib import Path

from infra.registries.hub import HUB_ID_PATTERN, HUB_PREFIX, HubModel
from infra.registries.mlflow_registry import REGISTRY_PREFIX, RegisteredModel
from infra.storage.files import write_atomically
from infra.storage.paths import resolve_path
from model.card import CARD_FILE, REQUIRED_FILES
from model.loading.integrity import verify_checkpoint
from pipelines.core.outputs import OUTPUT_FILES, locate_output
from prospect.errors import InputError

LICENCES_FILE = "licences.json"
"""Lists what a published checkpoint contains. A checkpoint that is trained from it inherits the list."""
PUBLISHED_FILES = *OUTPUT_FILES["checkpoint"], LICENCES_FILE
"""The only files that are downloaded and, with a model card, uploaded."""
CHECKPOINT_HELP = "a directory, an s3:// prefix, hf://OWNER/NAME or models:/NAME/VERSION"


def is_remote_checkpoint(text: str) -> bool:
    """Return whether `text` is a reference to the hub or the registry."""
    return text.startswith((HUB_PREFIX, REGISTRY_PREFIX))


def parse_reference(text: str) -> HubModel | RegisteredModel:
    """Parse the `hf://` or `models:/` reference `text`, or raise `InputError`."""
    if not is_remote_checkpoint(text):
        raise InputError(f"{text!r} is neither hf://OWNER/NAME nor models:/NAME.")
    return HubModel.from_text(text) if text.startswith(HUB_PREFIX) else RegisteredModel.from_text(text)


def normalize_checkpoint(text: str) -> str:
    """Return a reference unchanged, and a path as an absolute one, which cannot be taken for a stage name."""
    if is_remote_checkpoint(text):
        return text
    _reject_bare_hub_id(text)
    return str(resolve_path(text))


def locate_checkpoint(text: str) -> Path:
    """Return the local or S3 directory of the checkpoint `text`. A reference is downloaded."""
    if is_remote_checkpoint(text):
        return download_checkpoint(text)[1]
    _reject_bare_hub_id(text)
    return locate_output(text)


def format_hub_advice(text: str) -> str:
    """Return a sentence to append to the error about the missing path `text`, if it resembles a hub id."""
    if HUB_ID_PATTERN.fullmatch(text) and not resolve_path(text.partition("/")[0]).exists():
        return f" For a model on the Hugging Face hub, write {HUB_PREFIX}{text}."
    return ""


def _reject_bare_hub_id(text: str) -> None:
    if advice := format_hub_advice(text):
        raise InputError(f"{text} does not exist. Check the path.{advice}")


def download_checkpoint(reference: str) -> tuple[str, Path]:
    """Download `reference` to this node's cache. Returns its immutable reference, and its directory."""
    pinned_model, directory = parse_reference(reference).download_files(PUBLISHED_FILES)
    missing_names = [name for name in REQUIRED_FILES if not (directory / name).is_file()]
    if missing_names:
        raise InputError(f"{reference} is not a PROSPECT checkpoint: it has no {missing_names[0]}.")
    return str(pinned_model), directory


def copy_checkpoint(source_directory: Path, destination_directory: Path) -> None:
    """Verify a local checkpoint and copy its `PUBLISHED_FILES`. The copy is complete once it has its card."""
    verify_checkpoint(source_directory)
    for name in sorted(PUBLISHED_FILES, key=lambda name: name == CARD_FILE):
        if (source_directory / name).is_file():
            with write_atomically(destination_directory / name) as temporary_path:
                shutil.copyfile(source_directory / name, temporary_path)
