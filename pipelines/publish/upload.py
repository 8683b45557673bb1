"""Selects the files of a checkpoint that may be shared, and uploads them."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from infra.registries.hub import HubModel
from infra.registries.mlflow_registry import RegisteredModel
from infra.storage.files import download_cached
from model.card import CARD_FILE, Card
from model.loading.integrity import CHECKSUMMED_FILES, verify_checkpoint
from pipelines.core.checkpoints import LICENCES_FILE, PUBLISHED_FILES, locate_checkpoint, parse_reference
from pipelines.publish.components import Component, Licences, assign_licences, describe_weights
from pipelines.publish.model_card import MODEL_CARD_FILE, render_model_card
from pipelines.publish.provenance import trace_components
from prospect.errors import InputError
from prospect.files import hash_file, read_json

_LOCATION_PATTERN = re.compile(r"(/|~|s3://).*")


def publish_checkpoint(
    checkpoint: str, destination: str, licences: Mapping[str, str], public: bool, dry_run: bool
) -> dict[str, Any]:
    """Upload `checkpoint` and its model card to `destination`, an `hf://` or `models:/` reference.

    `licences` states the licences of components, by name. `public` applies to a hub repository.
    Returns the immutable `reference` (None after a `dry_run`), the `files`, the `licences` and `model_card`.
    """
    target = _parse_destination(destination, public)
    directory = locate_checkpoint(checkpoint)
    card = Card.read(directory, load_plugins=False)
    components = assign_licences(_list_components(directory, card), licences)
    title = target.repository if isinstance(target, HubModel) else target.name
    model_card = render_model_card(title, str(target), card, components)
    local_directory = download_cached(directory)
    verify_checkpoint(local_directory)
    files = {name: local_directory / name for name in PUBLISHED_FILES if (local_directory / name).is_file()}
    generated_texts = {
        CARD_FILE: _build_portable_card(local_directory),
        LICENCES_FILE: Licences(components=components).model_dump_json(indent=2),
        MODEL_CARD_FILE: model_card,
    }
    with tempfile.TemporaryDirectory(prefix="prospect-") as temporary_directory:
        for name, text in generated_texts.items():
            files[name] = Path(temporary_directory, name)
            files[name].write_text(text, encoding="utf-8")
        reference = None if dry_run else _upload_files(target, files, components, public)
    return {
        "reference": reference,
        "files": sorted(files),
        "licences": [component.model_dump() for component in components],
        "model_card": model_card,
    }


def _parse_destination(destination: str, public: bool) -> HubModel | RegisteredModel:
    target = parse_reference(destination)
    if isinstance(target, HubModel):
        if target.revision:
            raise InputError(
                f"{destination}: a checkpoint is published to the main branch. Remove the @ part."
            )
    elif target.version:
        raise InputError(f"{destination}: the registry numbers the versions. Write models:/{target.name}.")
    elif public:
        raise InputError("--public applies only to the hub. The registry's server controls its access.")
    return target


def _list_components(checkpoint_directory: Path, card: Card) -> list[Component]:
    traced = trace_components(checkpoint_directory)
    weights = describe_weights(card.model, traced)
    weight_kinds = {component.kind for component in weights}
    return [*weights, *(component for component in traced if component.kind not in weight_kinds)]


def _build_portable_card(checkpoint_directory: Path) -> str:
    """Return the text of `prospect.json`, without local paths and with the checksums of the other files."""
    path = checkpoint_directory / CARD_FILE
    fields = read_json(path, dict[str, Any])
    model = {
        key: value if key == "prompt" else _shorten_paths(value) for key, value in fields["model"].items()
    }
    files = (checkpoint_directory / name for name in CHECKSUMMED_FILES)
    checksums = {file.name: hash_file(file) for file in files if file.is_file()}
    portable_fields = fields | {"model": model, "checksums": checksums}
    if portable_fields == fields:  # The same bytes give the same fingerprints as the original checkpoint.
        return path.read_text(encoding="utf-8")
    return json.dumps(portable_fields, indent=2, ensure_ascii=False)


def _shorten_paths(value: Any) -> Any:
    """Return the JSON `value` with each absolute path or S3 URL replaced by `./` and its last component."""
    if isinstance(value, dict):
        return {key: _shorten_paths(element) for key, element in value.items()}
    if isinstance(value, list):
        return list(map(_shorten_paths, value))
    if isinstance(value, str) and _LOCATION_PATTERN.match(value):
        return f"./{PurePath(value).name}"
    return value


def _upload_files(
    target: HubModel | RegisteredModel, files: Mapping[str, Path], components: list[Component], public: bool
) -> str:
    if isinstance(target, HubModel):
        obsolete_names = [name for name in PUBLISHED_FILES if name not in files]
        return str(target.upload_files(files, obsolete_names, public))
    tags = {f"licence.{component.name}": component.licence or "unknown" for component in components}
    return str(target.upload_files(files, files[MODEL_CARD_FILE].read_text(encoding="utf-8"), tags))
