"""A pretrained backbone's files, from a directory or the Hugging Face hub. Only safetensors are read."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from torch import Tensor
from transformers import Qwen2Tokenizer

from model import backbones
from model.config import ModelConfig
from model.loading.weights import require_shapes
from prospect.errors import InputError
from prospect.files import hash_file, read_json, read_text, reject_lfs_pointer
from prospect.plugins import list_plugins
from prospect.settings import hash_json

OUTPUT_HEAD_NAME = "language.lm_head.weight"
INPUT_EMBEDDINGS_NAME = "language.model.embed_tokens.weight"


class PretrainedBackbone:
    """Reads the settings, weights and tokenizer of a pretrained backbone. Create it with `open`."""

    def __init__(
        self,
        source: str,
        directory: Path,
        config: backbones.Json,
        family: str,
        layout: backbones.Layout,
        files: dict[Path, Any],
    ) -> None:
        self._source = source
        self._directory = directory
        self._config = config
        self._family = family
        self._layout = layout
        self._weight_paths = list(files)
        self._files_by_tensor = {name: file for file in files.values() for name in file.keys()}  # noqa: SIM118

    @classmethod
    def open(cls, source: str, family: str | None = None) -> Self:
        """Open `source`, a directory or a hub name to download. Raises `InputError` if it is unusable.

        The family is detected among the built-in ones, unless `family` is from another package.
        """
        directory = _resolve_directory(source)
        config = read_json(directory / "config.json", dict[str, Any])
        backbones.reject_linear_attention(config, source)
        files = {path: _open_safetensors(path) for path in sorted(directory.glob("model*.safetensors"))}
        if not files:
            raise InputError(
                f"{source} has no model*.safetensors. Pickled weights are not read: convert them."
            )
        families = list_plugins(backbones.__name__)
        if family and family not in families:
            families = [family]
        for name in families:
            layout = backbones.load_family(name).layout(config)
            if layout:
                return cls(source, directory, config, name, layout, files)
        raise InputError(
            f"{source} is a {config.get('model_type')!r} model. The families are: {', '.join(families)}. "
            "Set model.backbone.family to use another."
        )

    def read_config_fields(self, config: ModelConfig) -> dict[str, Any]:
        """Return the fields of `ModelConfig` that the files determine. `config` gives sizes they omit."""
        sizes = self._read_sizes(config)
        vocabulary = sorted(self.load_tokenizer().get_vocab().items())
        checksum = hash_json(*map(hash_file, self._weight_paths), vocabulary)
        return {
            "grid": self._layout.grid(sizes["vision"]["image_size"] // sizes["vision"]["patch_size"]),
            "backbone": {"family": self._family, "checksum": checksum, **sizes},
        }

    def validate_shapes(self, parameter_shapes: dict[str, list[int]]) -> None:
        """Raise `InputError` unless the files hold exactly the policy's pretrained parameters.

        The message uses the tensor names of the files.
        """
        expected_shapes = {}
        for name, shape in parameter_shapes.items():
            stored_name = self._get_stored_name(name)
            if stored_name:
                expected_shapes[stored_name] = shape
        actual_shapes = {
            name: file.get_slice(name).get_shape()
            for name, file in self._files_by_tensor.items()
            if not name.startswith(self._layout.unused)
        }
        require_shapes(expected_shapes, actual_shapes, self._source)

    def load_tensors(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return the stored value of each policy parameter in `names` that is pretrained."""
        stored_names = {name: self._get_stored_name(name) for name in names}
        tensors = {
            name: self._files_by_tensor[key].get_tensor(key) for name, key in stored_names.items() if key
        }
        if (
            OUTPUT_HEAD_NAME in tensors
            and stored_names[OUTPUT_HEAD_NAME] == stored_names[INPUT_EMBEDDINGS_NAME]
        ):
            tensors[OUTPUT_HEAD_NAME] = tensors[OUTPUT_HEAD_NAME].clone()  # Untie them for training.
        return tensors

    def load_tokenizer(self) -> Tokenizer:
        """Return the backbone's tokenizer, with truncation and padding disabled."""
        path = self._directory / "tokenizer.json"
        if path.exists():
            tokenizer = Tokenizer.from_str(read_text(path))
        elif (self._directory / "merges.txt").exists():  # LLaVA's training code saves only the slow form.
            tokenizer = Qwen2Tokenizer.from_pretrained(self._directory).backend_tokenizer
        else:
            raise InputError(f"{self._source} has no tokenizer.json, and no vocab.json with merges.txt.")
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def _read_sizes(self, config: ModelConfig) -> backbones.Json:
        layout = self._layout
        read_sizes = backbones.load_family(self._family).read_sizes
        if read_sizes:
            path = self._directory / "preprocessor_config.json"
            return read_sizes(layout, read_json(path, dict[str, Any]) if path.exists() else {}, config.grid)
        if layout.vision:
            vision = backbones.read_vision_sizes(layout.vision)
        else:
            vision = config.backbone.vision.get_fingerprint_fields()
        return {"vision": vision, "language": backbones.read_language_sizes(layout.text)}

    def _get_stored_name(self, name: str) -> str | None:
        stored_name = self._layout.get_stored_name(name)
        is_tied = self._layout.text.get("tie_word_embeddings") or self._config.get("tie_word_embeddings")
        if name == OUTPUT_HEAD_NAME and is_tied and stored_name not in self._files_by_tensor:
            return self._get_stored_name(INPUT_EMBEDDINGS_NAME)
        return stored_name


def resolve_revision(source: str) -> str:
    """Download `source`, a hub name with an optional `@REVISION`, and return it as `NAME@COMMIT`."""
    commit = _download_snapshot(source).name  # The hub's cache names a snapshot's directory by its commit.
    return f"{source.partition('@')[0]}@{commit}"


def _resolve_directory(source: str) -> Path:
    path = Path(source).expanduser()
    return path if path.is_dir() else _download_snapshot(source)


def _download_snapshot(source: str) -> Path:
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@([\w./-]+))?", source)
    if not match or Path(match[1]).parent.is_dir():
        raise InputError(f"{source} is not a directory, nor a name on the Hugging Face hub. Check the path.")
    name, revision = match.groups()
    huggingface_hub.utils.disable_progress_bars()
    try:
        patterns = ["*.json", "merges.txt", "model*.safetensors"]
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's errors and its HTTP client's share no other base.
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source} is not a directory, and cannot be downloaded from the hub: {reason}"
        ) from None


def _open_safetensors(path: Path) -> Any:
    reject_lfs_pointer(path)
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a valid safetensors file ({error}). Download it again.") from None
