"""CUT3R's feature path (Wang et al., arXiv 2501.12387): equations 6 and 7. It has no prediction heads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model.config import Cut3rConfig
from model.cuda_graphs import EagerExecutor
from model.layers import DecoderLayer, EncoderLayer, Rope
from model.preprocess import preprocess_cut3r


class Cut3rState(NamedTuple):
    """The recurrent state of a batch of streams."""

    tokens: Tensor  # s_t: [batch, state size, width]
    memory: Tensor  # Pose memory: [batch, memory size, 2 x width], in float32
    frame_count: Tensor  # Frames received so far: [batch]


def build_grid_positions(count: int, column_count: int, device: torch.device | None = None) -> Tensor:
    """Return the (y, x) positions, [count, 2], of tokens in a row-major grid with `column_count` columns."""
    index = torch.arange(count, device=device)
    return torch.stack([index // column_count, index % column_count], dim=1)


def build_state_positions(count: int, device: torch.device | None = None) -> Tensor:
    """Return the positions, [count, 2], of state tokens in a near-square grid of even width."""
    side = math.isqrt(count)
    return build_grid_positions(count, side + side % 2, device)


def _build_decoder(config: Cut3rConfig, width: int, head_count: int, depth: int) -> nn.ModuleList:
    return nn.ModuleList(
        DecoderLayer(width, head_count, config.mlp_ratio, config.layer_norm_eps) for _ in range(depth)
    )


class PoseMemory(nn.Module):
    """An attention memory that retrieves the poses of earlier frames similar to the current one."""

    def __init__(self, config: Cut3rConfig) -> None:
        super().__init__()
        width = config.dec_embed_dim
        self.proj_q = nn.Linear(config.enc_embed_dim, width)
        self.masked_token = nn.Parameter(torch.empty(1, 1, width))
        self.mem = nn.Parameter(torch.empty(1, config.local_mem_size, 2 * width))
        self.read_blocks = _build_decoder(config, 2 * width, config.dec_num_heads, config.local_mem_depth)
        self.write_blocks = _build_decoder(config, 2 * width, config.dec_num_heads, config.local_mem_depth)

    def read(self, memory: Tensor, key: Tensor) -> Tensor:
        """Return the pose token, [batch, 1, width], that `memory` holds for `key`, [batch, 1, width]."""
        query = torch.cat([key, self.masked_token.expand_as(key)], dim=-1)
        for layer in self.read_blocks:
            query = layer(query, memory)
        return query[..., key.shape[-1] :]

    def write(self, memory: Tensor, key: Tensor, pose: Tensor) -> Tensor:
        """Return `memory`, [batch, memory size, 2 x width], updated with `key` and `pose`."""
        entry = torch.cat([key, pose], dim=-1)
        for layer in self.write_blocks:
            memory = layer(memory, entry)
        return memory


class Cut3r(nn.Module):
    """CUT3R's image encoder and recurrent decoders. It implements `model.encoders.Network`."""

    def __init__(self, config: Cut3rConfig) -> None:
        super().__init__()
        self.config = config
        encoder_width = config.enc_embed_dim
        width = config.dec_embed_dim
        eps = config.layer_norm_eps
        self.patch_embed = nn.ModuleDict(
            {"proj": nn.Conv2d(3, encoder_width, config.patch_size, config.patch_size)}
        )
        self.enc_blocks = nn.ModuleList(
            EncoderLayer(encoder_width, config.enc_num_heads, config.mlp_ratio, eps)
            for _ in range(config.enc_depth)
        )
        self.enc_norm = nn.LayerNorm(encoder_width, eps)
        self.register_tokens = nn.Embedding(config.state_size, encoder_width)
        self.pose_token = nn.Parameter(torch.empty(1, 1, width))
        self.pose_retriever = PoseMemory(config)
        self.decoder_embed = nn.Linear(encoder_width, width)
        self.decoder_embed_state = nn.Linear(encoder_width, width)
        self.dec_blocks = _build_decoder(config, width, config.dec_num_heads, config.dec_depth)
        self.dec_blocks_state = _build_decoder(config, width, config.state_dec_num_heads, config.dec_depth)
        self.dec_norm = nn.LayerNorm(width, eps)
        self.dec_norm_state = nn.LayerNorm(width, eps)

    def start(self) -> Cut3rState:
        """Return the initial state of one stream."""
        tokens = self.decoder_embed_state(self.register_tokens.weight)[None]
        # Each frame adds to the pose memory and nothing normalizes it, so bfloat16 would round the sums away.
        memory = self.pose_retriever.mem.float()
        return Cut3rState(tokens, memory, torch.zeros(1, dtype=torch.long, device=tokens.device))

    def encode_frames(self, frames: Tensor) -> Tensor:
        """[n, height, width, 3] in uint8 -> [n, rows, columns, width]."""
        patch = self.config.patch_size
        images = preprocess_cut3r(frames, self.config.image_size, self.config.crop, patch)
        return self.encode_images(images.to(self.pose_token.dtype)).unflatten(
            1, (images.shape[2] // patch, -1)
        )

    def advance(
        self, encoded: Tensor, states: Sequence[Cut3rState | None], executor: EagerExecutor
    ) -> tuple[Tensor, list[Cut3rState]]:
        """Decode each stream's next frame, [streams, rows, columns, encoder width].

        Returns F_t, [streams, rows x columns, width], and new states that share no memory.
        """
        initial_state = None if all(states) else self.start()
        fields = map(torch.cat, zip(*(state or initial_state for state in states), strict=True))
        patches, *next_fields = executor(self._decode_grid, encoded, *fields)
        rows = zip(*(torch.ops.aten.split_copy(field, 1) for field in next_fields), strict=True)
        return patches, [Cut3rState(*row) for row in rows]

    def _decode_grid(self, encoded: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        _, patches, next_state = self.decode_frame(
            encoded.flatten(1, 2), encoded.shape[2], Cut3rState(*state)
        )
        return patches, *next_state

    def encode_images(self, images: Tensor) -> Tensor:
        """Equation 6: [batch, 3, height, width] in [-1, 1] -> [batch, patches, encoder width]."""
        patches = self.patch_embed["proj"](images)
        x = patches.flatten(2).mT
        positions = build_grid_positions(x.shape[1], patches.shape[3], x.device)
        rope = Rope(positions, x.shape[2] // self.config.enc_num_heads, self.config.rope_base)
        for layer in self.enc_blocks:
            x = layer(x, rope)
        return self.enc_norm(x)

    def decode_frame(
        self, encoded: Tensor, column_count: int, state: Cut3rState
    ) -> tuple[Tensor, Tensor, Cut3rState]:
        """Equation 7: the image tokens and the state attend to each other in every layer.

        `encoded` is [batch, patches, encoder width]. Returns the pose token p'_t, [batch, 1, width], the
        features F_t, [batch, patches, width], and the next state.
        """
        key = self.pose_retriever.proj_q(encoded.mean(1, keepdim=True))
        recalled = self.pose_retriever.read(state.memory, key)
        pose = torch.where(state.frame_count[:, None, None] == 0, self.pose_token, recalled)
        image_tokens = torch.cat([pose, self.decoder_embed(encoded)], dim=1)
        state_tokens = state.tokens

        patch_positions = build_grid_positions(encoded.shape[1], column_count, image_tokens.device)
        image_positions = torch.cat([patch_positions[:1] - 1, patch_positions])
        state_token_positions = build_state_positions(state_tokens.shape[1], image_tokens.device)
        image_ropes = self._build_ropes(self.config.dec_num_heads, image_positions, state_token_positions)
        state_ropes = self._build_ropes(
            self.config.state_dec_num_heads, state_token_positions, image_positions
        )
        for image_layer, state_layer in zip(self.dec_blocks, self.dec_blocks_state, strict=True):
            next_image_tokens = image_layer(image_tokens, state_tokens, *image_ropes)
            state_tokens = state_layer(state_tokens, image_tokens, *state_ropes)
            image_tokens = next_image_tokens

        image_tokens = self.dec_norm(image_tokens)
        pose_token = image_tokens[:, :1]
        memory = self.pose_retriever.write(state.memory, key, pose_token)
        next_state = Cut3rState(self.dec_norm_state(state_tokens), memory, state.frame_count + 1)
        return pose_token, image_tokens[:, 1:], next_state

    def _build_ropes(self, head_count: int, *positions: Tensor) -> list[Rope]:
        return [
            Rope(token_positions, self.config.dec_embed_dim // head_count, self.config.rope_base)
            for token_positions in positions
        ]
