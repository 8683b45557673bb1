"""Locates, validates and downloads a model's pretrained weights, and pins remote checkpoints."""

import logging
import threading
from pathlib import Path
from typing import Literal

from infra.storage.files import download_cached, write_json
from infra.storage.paths import get_s3_path, resolve_path
from model.card import CARD_FILE
from model.config import ModelConfig
from pipelines.core.checkpoints import (
    copy_checkpoint,
    download_checkpoint,
    is_remote_checkpoint,
    locate_checkpoint,
)
from prospect.files import read_json
from prospect.settings import hash_json

logger = logging.getLogger(__name__)

Part = Literal["backbone", "spatial"]
PARTS: tuple[Part, Part] = "backbone", "spatial"
REVISIONS_FILE = "revisions.json"
REMOTE_CHECKPOINTS_DIRECTORY = "remote-checkpoints"
"""Holds a root's copies of remote checkpoints, so that workers need no access to the hub or the registry."""

_REVISIONS_LOCK = threading.Lock()
"""The runs of a sweep share one root and save from several threads."""


class HubRevisions:
    """Pins each hub name and registry reference to the commit or version of the first run under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._path = root / REVISIONS_FILE
        self._pins: dict[str, str] = {}
        self._downloads: dict[str, Path] = {}
        """The local directory of each pinned reference that `save_pins` has yet to copy to the root."""

    def pin_source(self, source: str) -> str:
        """Return `source`, a hub name with an optional `@REVISION`, as `NAME@COMMIT`."""
        from model.loading.pretrained import resolve_revision  # This imports torch.

        pinned_source = (self._pins | self._read_pins()).get(source) or resolve_revision(source)
        if pinned_source != source:
            self._pins[source] = pinned_source
        return pinned_source

    def locate_checkpoint(self, text: str) -> Path:
        """Return the directory of the checkpoint `text`, a path or a reference, without writing to the root.

        A reference's directory is in this node's cache until `save_pins`, and in the root from then on.
        """
        if not is_remote_checkpoint(text):
            return locate_checkpoint(text)
        reference = (self._pins | self._read_pins()).get(text, text)
        if reference not in self._downloads and not self._has_copy(reference):
            reference, download_directory = download_checkpoint(reference)
            self._downloads[reference] = download_directory
        self._pins[text] = reference
        return self._downloads.get(reference) or self._get_copy_directory(reference)

    def save_pins(self) -> None:
        """Store the pins and the downloaded checkpoints. The caller holds the lock on `root`."""
        with _REVISIONS_LOCK:
            for reference, download_directory in self._downloads.items():
                if not self._has_copy(reference):
                    copy_checkpoint(download_directory, self._get_copy_directory(reference))
            self._downloads.clear()
            saved = self._read_pins() if self._pins else {}
            if self._pins.keys() - saved.keys():
                write_json(self._path, self._pins | saved)
        for text, reference in self._pins.items():
            if is_remote_checkpoint(text) and text != reference:
                logger.info("%s is pinned to %s in %s", text, reference, self._path)

    def _get_copy_directory(self, reference: str) -> Path:
        return self._root / REMOTE_CHECKPOINTS_DIRECTORY / hash_json(reference)

    def _has_copy(self, reference: str) -> bool:
        return (self._get_copy_directory(reference) / CARD_FILE).is_file()

    def _read_pins(self) -> dict[str, str]:
        return read_json(self._path, dict[str, str]) if self._path.is_file() else {}


def validate_weights(model: ModelConfig, part: Part, source: str, revisions: HubRevisions) -> ModelConfig:
    """Return `model` with the configuration of `part` completed from the weights at `source`.

    `source` is a path or, for the backbone, a hub name. Raises `InputError` if the weights do not match.
    """
    from model.loading.initialization import resolve_backbone_config, resolve_spatial_config

    path = resolve_path(source)
    if part == "spatial" or get_s3_path(path) or path.exists():
        source = str(path)
    elif model.backbone.weights.startswith(f"{source}@"):  # A checkpoint keeps its own commit.
        source = model.backbone.weights
    else:
        source = revisions.pin_source(source)
    overrides: dict[str, object] = {part: {"weights": source}}
    resolve_config = resolve_backbone_config if part == "backbone" else resolve_spatial_config
    return resolve_config(download_weights(model.copy_with_overrides(overrides))).copy_with_overrides(
        overrides
    )


def download_weights(model: ModelConfig) -> ModelConfig:
    """Return `model` with its pretrained weights on S3 replaced by local copies."""
    overrides: dict[str, object] = {}
    for part in PARTS:
        path = resolve_path(getattr(model, part).weights)
        if get_s3_path(path):
            overrides[part] = {"weights": str(download_cached(path))}
    return model.copy_with_overrides(overrides)
