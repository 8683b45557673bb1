"""A checkpoint's `prospect.json`: what inference needs besides the weights. Reading it needs no torch."""

from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from model.config import ModelConfig
from model.plugin_kinds import BACKBONES, ENCODERS, WITHOUT_PLUGINS
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import parse_json, read_text, reject_lfs_pointer
from prospect.settings import Settings

CARD_FILE = "prospect.json"
TOKENIZER_FILE = "tokenizer.json"
REQUIRED_FILES = CARD_FILE, TOKENIZER_FILE, "policy.safetensors", "spatial.safetensors"
"""The files that inference needs. Further training also needs `predictors.safetensors`."""
CHECKPOINT_FILES = *REQUIRED_FILES, "predictors.safetensors"
"""All files of a checkpoint. Other files in its directory are ignored."""


class Card(Settings):
    """The settings stored with a checkpoint."""

    format: Literal[1] = 1
    model: ModelConfig
    embodiment: Embodiment
    teachers: str
    """The fingerprint of the teachers whose latents the model was trained on."""

    @staticmethod
    def from_model(model: ModelConfig, embodiment: Embodiment) -> "Card":
        """Return the card of a checkpoint with these settings."""
        return Card(model=model, embodiment=embodiment, teachers=model.hash_teacher_identity())

    @staticmethod
    def read(checkpoint: Path, load_plugins: bool = True) -> "Card":
        """Return the settings stored in the directory `checkpoint`. The weights are not read.

        Raises `InputError` if its backbone family or spatial encoder is missing or not trusted. With
        `load_plugins` false nothing is imported, and the card is for display only: build no model from it.
        """
        stored_card = read_stored_card(checkpoint)
        if load_plugins:
            path = checkpoint / CARD_FILE
            BACKBONES.require_trusted(stored_card.model.backbone.family, path)
            ENCODERS.require_trusted(stored_card.model.spatial.encoder, path)
            stored_card = parse_json(
                TypeAdapter(StoredCard), stored_card.model_dump_json(exclude_unset=True), path
            )
        return Card(**{name: getattr(stored_card, name) for name in Card.model_fields})


class StoredCard(Card):
    """The content of `prospect.json`: the settings, and what describes one checkpoint's files."""

    checksums: dict[str, str] = {}
    """The SHA-256 of each other checkpoint file, by name. Releases up to 0.4.0 stored none."""


def read_stored_card(checkpoint_directory: Path) -> StoredCard:
    """Return the content of `prospect.json`, without loading the plugins that it names.

    Raises `InputError` if one of `REQUIRED_FILES` is missing.
    """
    missing = [name for name in REQUIRED_FILES if not (checkpoint_directory / name).is_file()]
    if missing:
        raise InputError(
            f"{checkpoint_directory} is not a checkpoint: it has no {missing[0]}. A run's summary.json gives "
            "the path of its checkpoint."
        )
    for name in REQUIRED_FILES:
        reject_lfs_pointer(checkpoint_directory / name)
    path = checkpoint_directory / CARD_FILE
    return parse_json(TypeAdapter(StoredCard), read_text(path), path, context=WITHOUT_PLUGINS)
