"""Spatial encoders. Each module here defines one, as `ENCODER`, and so can a plugin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from model.config import SpatialConfig
from model.cuda_graphs import EagerExecutor
from model.plugin_kinds import ENCODERS
from prospect.embodiment import Camera
from prospect.settings import Settings


class Network(Protocol):
    """The methods that a spatial encoder's `nn.Module` implements."""

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Run the stateless part: uint8 [n, height, width, 3] -> [n, rows, columns, any width]."""

    def advance(self, encoded: Tensor, states: Sequence[Any], run: EagerExecutor) -> tuple[Tensor, list[Any]]:
        """Run the recurrent part on each stream's next `encoded` frame and its state, which starts as None.

        Returns the features, [n, rows x columns, width], and the new states. `run` executes fixed-shape
        functions.
        """


@dataclass(frozen=True)
class Encoder:
    """The functions that define one spatial encoder."""

    network: Callable[[SpatialConfig], nn.Module]
    """Builds a `Network`."""
    read: Callable[[Path], dict[str, Tensor]]
    """Reads the network's state dict from the file that its authors released."""
    width: Callable[[SpatialConfig], int]
    """Returns the width of the network's features."""
    flops: Callable[[SpatialConfig, Camera], float]
    """Returns the estimated FLOPs per frame."""
    check_file: Callable[[SpatialConfig, Path], None] | None = None
    """Raises `InputError` if a file with the right tensor names and shapes does not suit the settings."""
    settings_class: type[Settings] | None = None
    """The class of `model.spatial.settings`, which the functions read as `SpatialConfig.settings`."""


def load_encoder(settings: SpatialConfig) -> Encoder:
    """Return the encoder that `settings.encoder` names."""
    return ENCODERS.load(settings.encoder)


def get_spatial_width(settings: SpatialConfig) -> int:
    """Return the width of F^3D for the encoder that `settings` selects."""
    return load_encoder(settings).width(settings)
