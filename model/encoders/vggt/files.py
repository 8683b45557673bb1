"""The released files of VGGT and StreamVGGT, whose weights InfiniteVGGT uses. No pickled code is run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from model.config import SpatialConfig
from prospect.errors import InputError
from prospect.files import hash_file

T = TypeVar("T")

UNUSED_PREFIXES = (
    "camera_head.",
    "point_head.",
    "depth_head.",
    "track_head.",
    "aggregator.patch_embed.mask_token",
)

RELEASES = {"vggt": "VGGT-1B", "infinite_vggt": "StreamVGGT"}
"""The release whose weights each encoder needs. Both releases have the same tensor names and shapes."""
ENCODERS_BY_CHECKSUM = {
    "f164acf60724910d8fe1578bb499d800850c7bb0948db7555c413f9fbe60467e": "vggt",  # model.safetensors
    "d15bf50a8615c8225ed48b51ea5cac673d82442ec0309036df555a053253afe0": "vggt",  # model.pt
    "3d3d914d09609fdb485e16947c4885cca0e5ea4e5557598a3b3ffb1cfe0a2f59": "infinite_vggt",  # checkpoints.pth
}
ENCODERS_BY_FILE_NAME = {"model.pt": "vggt", "checkpoints.pth": "infinite_vggt"}
"""Both releases have a `model.safetensors`."""


def select_feature_weights(state_dict: Mapping[str, T]) -> dict[str, T]:
    """Return the entries of a released `state_dict` that `Vggt` has, under its names."""
    return {
        name.removeprefix("aggregator."): tensor
        for name, tensor in state_dict.items()
        if not name.startswith(UNUSED_PREFIXES)
    }


def read_vggt(path: Path) -> dict[str, Tensor]:
    """Return the state dict for `Vggt` from the file `path`. Raises `InputError` if it is invalid."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Download VGGT's weights, and set model.spatial.weights.")
    try:
        is_pickled = path.suffix != ".safetensors"
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True) if is_pickled else load_file(path)
    except (OSError, ValueError, RuntimeError, SafetensorError, pickle.UnpicklingError):
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(
            f"{path} is not a valid VGGT checkpoint, which holds only tensors. "
            "Download it again, or check model.spatial.encoder."
        )
    return select_feature_weights(tensors)


def check_release(settings: SpatialConfig, path: Path) -> None:
    """Raises `InputError` if `path` holds the weights of the release that `settings.encoder` does not use.

    A released file is identified by its SHA-256. Any other, such as a converted copy, is identified by
    its path, unless `settings.checksum` selects exactly that file.
    """
    actual_encoder = ENCODERS_BY_CHECKSUM.get(hash_file(path))
    evidence = "SHA-256"
    advice = ""
    if actual_encoder is None and settings.checksum is None:
        actual_encoder = _infer_encoder(path)
        evidence = "path"
        advice = f" If the path is misleading, set model.spatial.checksum={hash_file(path)}."
    if settings.encoder in RELEASES and actual_encoder and actual_encoder != settings.encoder:
        raise InputError(
            f"{path} holds {RELEASES[actual_encoder]}'s weights according to its {evidence}, but "
            f"model.spatial.encoder={settings.encoder} needs {RELEASES[settings.encoder]}'s. "
            f"Change model.spatial.weights, or set model.spatial.encoder={actual_encoder}.{advice}"
        )


def _infer_encoder(path: Path) -> str | None:
    """Return the encoder that the file name or directory name of `path` suggests, if any."""
    for component in path.name, path.parent.name:
        for name in "infinite_vggt", "vggt":
            if RELEASES[name].casefold() in component.casefold():
                return name
    return ENCODERS_BY_FILE_NAME.get(path.name)
