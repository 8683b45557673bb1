"""A spatial encoder whose features are a moving average of each image region's colour."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveInt
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from model.config import SpatialConfig
from model.cuda_graphs import EagerExecutor
from model.encoders import Encoder
from prospect.embodiment import Camera
from prospect.settings import Settings


class ColourSettings(Settings):
    """A recipe sets these under `model.spatial.settings`."""

    side: PositiveInt = 6
    """Number of regions along each edge of a frame."""
    width: PositiveInt = 16
    """Number of features per region."""
    decay: float = Field(0.5, ge=0, lt=1)
    """Weight of the previous turn's features in the moving average."""


class ColourNetwork(nn.Module):
    """A stream's state is its previous features."""

    def __init__(self, config: SpatialConfig) -> None:
        super().__init__()
        self.settings: ColourSettings = config.settings
        self.projection = nn.Linear(3, self.settings.width)

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Map uint8 [n, height, width, 3] to [n, side, side, feature width]."""
        colours = functional.adaptive_avg_pool2d(frames.permute(0, 3, 1, 2) / 255, self.settings.side)
        return self.projection(colours.permute(0, 2, 3, 1).to(self.projection.weight.dtype))

    def advance(
        self, encoded: Tensor, states: Sequence[Tensor | None], run: EagerExecutor
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the features, [n, side x side, feature width], and each stream's new state."""
        averages = [
            current.clone() if previous is None else torch.lerp(current, previous, self.settings.decay)
            for current, previous in zip(encoded.flatten(1, 2), states, strict=True)
        ]
        return torch.stack(averages), averages


def estimate_flops(config: SpatialConfig, camera: Camera) -> float:
    """Return the FLOPs of pooling and projecting one frame."""
    return 3 * camera.width * camera.height + 6 * config.settings.side**2 * config.settings.width


ENCODER = Encoder(
    network=ColourNetwork,
    read=load_file,
    width=lambda config: config.settings.width,
    flops=estimate_flops,
    settings_class=ColourSettings,
)
