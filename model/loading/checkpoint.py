"""A checkpoint is a directory of safetensors and JSON files. It loads without DeepSpeed or Ray."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from model.card import CARD_FILE, TOKENIZER_FILE, Card, StoredCard
from model.config import ModelConfig
from model.loading.integrity import compute_checksums, verify_checkpoint
from model.loading.tensor_files import open_tensor_writer
from model.loading.weights import (
    ModuleT,
    build_uninitialized_module,
    get_tensor_shapes,
    load_state_dict_strict,
    require_shapes,
)
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from model.modules.spatial import SpatialEncoder
from model.tokens.prompt_builder import PromptBuilder
from prospect.errors import InputError
from prospect.files import read_text

PARTS: dict[str, Callable[[ModelConfig], nn.Module]] = {
    "policy": Policy,
    "predictors": Predictors,
    "spatial": SpatialEncoder,
}
"""The module class of each `PART.safetensors` file."""
HEADS_PREFIX = "heads."
"""Starts the name of each tensor of a loss's head."""
HEADS_PART = "predictors"
"""The part whose file also holds the heads, since inference needs neither."""


class Checkpoint:
    """A checkpoint in a local directory. Each part is loaded, on the CPU, only when it is requested."""

    def __init__(self, directory: Path, card: Card) -> None:
        self.directory = directory
        self.card = card

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Verify the checkpoint in `directory`. Raises `InputError` if a file is missing or corrupt."""
        verify_checkpoint(directory)
        return cls(directory, Card.read(directory))

    def load_prompt_builder(self) -> PromptBuilder:
        """Return a prompt builder with the stored tokenizer and prompt."""
        path = self.directory / TOKENIZER_FILE
        content = read_text(path)
        try:
            tokenizer = Tokenizer.from_str(content)
        except Exception as error:  # The library raises the base class.
            raise InputError(f"{path} is not a valid tokenizer: {error}") from None
        return PromptBuilder(self.card.model, tokenizer)

    def load_policy(self) -> Policy:
        """Return the policy with its stored weights."""
        return self._load_part(Policy, "policy")

    def load_predictors(self) -> Predictors:
        """Return the predictive branch with its stored weights."""
        return self._load_part(Predictors, "predictors")

    def load_spatial_encoder(self) -> SpatialEncoder:
        """Return the spatial encoder with its stored weights."""
        return self._load_part(SpatialEncoder, "spatial")

    @torch.no_grad()
    def load_heads(self, heads: nn.ModuleDict) -> None:
        """Copy the stored weights into each of `heads` that the checkpoint has, and leave the others as is.

        Raises `InputError` if the stored weights of a head do not fit it.
        """
        path = self.directory / f"{HEADS_PART}.safetensors"
        stored_tensors = _read_tensors(path)
        for head_name, head in heads.items():
            prefix = HEADS_PREFIX + head_name
            tensors = {name: value for name, value in stored_tensors.items() if name.startswith(f"{prefix}.")}
            if not tensors:
                continue
            parameters = dict(head.named_parameters(prefix=prefix))
            try:
                require_shapes(get_tensor_shapes(parameters), get_tensor_shapes(tensors), path)
            except InputError as error:
                raise InputError(
                    f"{error}\nRestore the settings of the loss, or give it another name to train a new head."
                ) from None
            for name, parameter in parameters.items():
                parameter.copy_(tensors[name])

    def _load_part(self, build: Callable[[ModelConfig], ModuleT], part: str) -> ModuleT:
        path = self.directory / f"{part}.safetensors"
        config = self.card.model
        module = build_uninitialized_module(build, config)
        tensors = {
            name: value for name, value in _read_tensors(path).items() if not name.startswith(HEADS_PREFIX)
        }
        return load_state_dict_strict(module, tensors, config, path)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def build_meta_module(config: ModelConfig, part: str) -> nn.Module:
    """Return one of `PARTS` on the meta device, with the shapes and dtypes that it has after loading."""
    with torch.device("meta"):
        module = build_uninitialized_module(PARTS[part], config)
    return load_state_dict_strict(module, module.state_dict(), config, part)


def build_checkpoint_layout(config: ModelConfig) -> dict[str, Tensor]:
    """Return a meta tensor for each tensor of a checkpoint, by name."""
    return nn.ModuleDict({part: build_meta_module(config, part) for part in PARTS}).state_dict()


def save_checkpoint(
    checkpoint_directory: Path,
    card: Card,
    tokenizer: Tokenizer,
    tensors: Mapping[str, Tensor],
    values: Iterable[tuple[str, Tensor]] | None = None,
) -> None:
    """Write a checkpoint. Each tensor's name starts with its part, as in `policy.fusion.w_q.weight`.

    The name of a head's tensor starts with `HEADS_PREFIX` instead.
    With `values`, `tensors` gives only the layout, and each value is written as it arrives, in any order.
    """
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    layouts: dict[str, dict[str, Tensor]] = {part: {} for part in PARTS}
    for name, tensor in tensors.items():
        part, local_name = _locate_tensor(name)
        layouts[part][local_name] = tensor
    with ExitStack() as stack:
        writers = {}
        for part, layout in layouts.items():
            writers[part] = stack.enter_context(
                open_tensor_writer(checkpoint_directory / f"{part}.safetensors", layout)
            )
        for name, tensor in tensors.items() if values is None else values:
            part, local_name = _locate_tensor(name)
            writers[part].write(local_name, tensor)
    tokenizer.save(str(checkpoint_directory / TOKENIZER_FILE))
    stored_card = StoredCard(**dict(card), checksums=compute_checksums(checkpoint_directory))
    (checkpoint_directory / CARD_FILE).write_text(stored_card.model_dump_json(indent=2), encoding="utf-8")


def _locate_tensor(name: str) -> tuple[str, str]:
    """Return the part whose file stores the tensor `name`, and its name in that file."""
    if name.startswith(HEADS_PREFIX):
        return HEADS_PART, name
    part, _, local_name = name.partition(".")
    return part, local_name
