"""CUT3R's released `.pth` files, read without running any pickled code."""

import collections
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from model.config import SpatialConfig
from prospect.errors import InputError

T = TypeVar("T")

UNUSED_MODULES = (
    "downstream_head",
    "patch_embed_ray_map",
    "enc_blocks_ray_map",
    "enc_norm_ray_map",
    "masked_img_token",
    "masked_ray_map_token",
)
"""The modules of a checkpoint that do not affect the features of RGB frames."""

STUBBED_GLOBALS = (
    "argparse.Namespace",
    "builtins.dict",
    "builtins.int",
    "builtins.list",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "typing.Any",
)
"""The globals that the pickled training settings refer to. Each is replaced by an empty class."""


def select_feature_weights(state_dict: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of a released `state_dict` that `Cut3r` has, under its names."""
    unwrapped = {name.removeprefix("module."): tensor for name, tensor in state_dict.items()}
    return {
        name: tensor for name, tensor in unwrapped.items() if name.partition(".")[0] not in UNUSED_MODULES
    }


def read_cut3r(path: Path) -> dict[str, Tensor]:
    """Return the state dict for `Cut3r` from the `.pth` file `path`. Raises `InputError` if it is invalid."""
    return select_feature_weights(_read_state_dict(path))


def check_input_size(settings: SpatialConfig, path: Path) -> None:
    """Raises `InputError` if the 224-pixel model would get the default input, which is the 512-pixel model's.

    Only their output heads differ in shape, and the features do not use those.
    """
    if {"image_size", "crop"} <= settings.model_fields_set:
        return
    if any("downstream_head.rgb_proj." in name for name in _read_state_dict(path)):
        raise InputError(
            f"{path} has a linear head, as CUT3R's 224-pixel model does. "
            "Set model.spatial.image_size=224 and model.spatial.crop=square."
        )


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"{path} does not exist. Download CUT3R's weights, and set model.spatial.weights.")
    stubs: list[Any] = [(type("Stub", (), {}), name) for name in STUBBED_GLOBALS]
    try:
        pickled_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        unexpected = sorted(set(pickled_globals) - {*STUBBED_GLOBALS, "collections.defaultdict"})
        if unexpected:
            raise InputError(f"{path} would run code ({', '.join(unexpected)}), unlike CUT3R's releases.")
        with torch.serialization.safe_globals([*stubs, collections.defaultdict]):
            return torch.load(path, "cpu", weights_only=True, mmap=True)["model"]
    except (OSError, ValueError, RuntimeError, KeyError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is not a valid CUT3R checkpoint ({error!r}). Download it again.") from None
