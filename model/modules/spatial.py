"""The frozen spatial encoder, shared by the teacher cache and the agent. It takes one frame per turn."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from model.config import ModelConfig
from model.cuda_graphs import EAGER_EXECUTOR, EagerExecutor
from model.encoders import Network, load_encoder
from model.preprocess import pool_tokens


class SpatialEncoderState(NamedTuple):
    """The recurrent state of one stream. It is never changed in place."""

    frame_count: int
    state: Any


def build_spatial_network(config: ModelConfig) -> nn.Module:
    """Return the network of the encoder that `config.spatial` selects, without loading weights."""
    return load_encoder(config.spatial).network(config.spatial)


class SpatialEncoder(nn.Module):
    """Computes F^3D (equations 6 and 7). Without fusion it has no weights, and its features are empty."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.settings = config.spatial
        self.grid = config.grid
        network = None if config.fusion.form == "none" else build_spatial_network(config)
        self._network_name = self.settings.module_name
        self.add_module(self._network_name, network)

    @property
    def network(self) -> Network:
        """The encoder's module, which is registered as `settings.module_name`. It is None without fusion."""
        return getattr(self, self._network_name)

    def forward(
        self,
        frames: Tensor,
        states: Sequence[SpatialEncoderState | None],
        executor: EagerExecutor = EAGER_EXECUTOR,
    ) -> tuple[Tensor, list[SpatialEncoderState | None]]:
        """Map uint8 [streams, height, width, 3] to F^3D_t, [streams, grid x grid, width], and the new states.

        A stream's initial state is None.
        """
        if self.network is None:
            return frames.new_empty(len(frames), 0), list(states)
        return self.advance(executor(self.encode_frames, frames), states, executor)

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Run the stateless part on any frames: uint8 [n, height, width, 3] -> [n, rows, columns, width]."""
        return self.network.encode_frames(frames)

    def advance(
        self,
        encoded: Tensor,
        states: Sequence[SpatialEncoderState | None],
        executor: EagerExecutor = EAGER_EXECUTOR,
    ) -> tuple[Tensor, list[SpatialEncoderState | None]]:
        """Run the recurrent part on each stream's next `encoded` frame. The result is as in `forward`."""
        previous_states = [state or SpatialEncoderState(0, None) for state in states]
        patches, network_states = self.network.advance(
            encoded, [previous.state for previous in previous_states], executor
        )
        next_states: list[SpatialEncoderState | None] = []
        for previous, network_state in zip(previous_states, network_states, strict=True):
            frame_count = previous.frame_count + 1
            should_restart = frame_count == self.settings.restart_every
            next_states.append(None if should_restart else SpatialEncoderState(frame_count, network_state))
        return pool_tokens(patches, (encoded.shape[1], encoded.shape[2]), self.grid), next_states
