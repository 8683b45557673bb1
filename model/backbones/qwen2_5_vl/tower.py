"""What the vision towers of Qwen2.5-VL and Qwen3-VL share.

transformers' towers read image sizes on the host and call attention once per image or window, so a CUDA graph
cannot record them. All frames have one size here, so these run its modules on a batch of row-major patches.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import apply_rotary_pos_emb_vision

from model.config import ModelConfig, VisionSizes
from model.qwen_config import MERGE_SIZE

TEMPORAL_PATCH_SIZE = 2
"""Number of consecutive frames that a patch spans. A still image is repeated."""


class PatchEmbedding(nn.Conv3d):
    """Maps still images, [n, 3, size, size], to [n, patches, width]."""

    def __init__(self, sizes: VisionSizes, bias: bool) -> None:
        kernel_size = TEMPORAL_PATCH_SIZE, sizes.patch_size, sizes.patch_size
        super().__init__(3, sizes.hidden_size, kernel_size, kernel_size, bias=bias)

    def forward(self, pixels: Tensor) -> Tensor:
        # Summing the kernel over time is equivalent to repeating the image.
        image = functional.conv2d(
            pixels.to(self.weight.dtype), self.weight.sum(2), self.bias, self.stride[1:]
        )
        return image.flatten(2).mT.contiguous()


class Attention(nn.Module):
    """Self-attention over [n, patches, width], with 2D rotary positions."""

    def __init__(self, sizes: VisionSizes) -> None:
        super().__init__()
        self.head_count = sizes.num_attention_heads
        self.qkv = nn.Linear(sizes.hidden_size, 3 * sizes.hidden_size)
        self.proj = nn.Linear(sizes.hidden_size, sizes.hidden_size)

    def forward(self, hidden: Tensor, rotary: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, self.head_count, -1)).unbind(2)
        query, key = apply_rotary_pos_emb_vision(query, key, *rotary)
        query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
        output = functional.scaled_dot_product_attention(query, key, value, bias)
        return self.proj(output.transpose(1, 2).flatten(2))


class Block(nn.Module):
    """A pre-norm transformer layer. `build_norm` takes the width and the epsilon."""

    def __init__(
        self, sizes: VisionSizes, build_norm: Callable[[int, float], nn.Module], mlp: nn.Module
    ) -> None:
        super().__init__()
        self.norm1 = build_norm(sizes.hidden_size, sizes.layer_norm_eps)
        self.norm2 = build_norm(sizes.hidden_size, sizes.layer_norm_eps)
        self.attn = Attention(sizes)
        self.mlp = mlp

    def forward(self, hidden: Tensor, rotary: tuple[Tensor, Tensor], bias: Tensor | None) -> Tensor:
        hidden = hidden + self.attn(self.norm1(hidden), rotary, bias)
        return hidden + self.mlp(self.norm2(hidden))


class QwenTower(nn.Module):
    """The base class of both towers. Its interface is that of `Family.tower`."""

    def __init__(
        self, config: ModelConfig, patch_embed: PatchEmbedding, rotary_emb: nn.Module, blocks: Iterable[Block]
    ) -> None:
        super().__init__()
        self.side = config.backbone.vision.side
        self.settings = config.backbone.settings
        self.use_checkpointing = False
        self.patch_embed = patch_embed
        self.rotary_emb = rotary_emb
        self.blocks = nn.ModuleList(blocks)

    def forward(self, pixels: Tensor) -> Tensor:
        """Map [n, 3, size, size] in [-1, 1] to [n, patches, levels x width].

        The first level is the last layer's output, and the others are DeepStack's.
        """
        hidden = self.embed_patches(self._normalize_pixels(pixels))
        indices = torch.arange(self.side**2, device=pixels.device)
        positions = torch.stack([indices // self.side, indices % self.side], dim=1)
        rotary = self.rotary_emb(hidden, positions)
        biases = self.build_attention_biases(positions, hidden.dtype)
        deepstack_levels = []
        for index, (block, bias) in enumerate(zip(self.blocks, biases, strict=True)):
            run_block: Any = block
            if self.use_checkpointing:
                run_block = functools.partial(checkpoint, block, use_reentrant=False)
            hidden = run_block(hidden, rotary, bias)
            if index in self.settings.deepstack_layers:
                deepstack_levels.append(hidden)
        return torch.cat([hidden, *deepstack_levels], dim=-1)

    def embed_patches(self, pixels: Tensor) -> Tensor:
        """Map normalized [n, 3, size, size] to the first layer's input, [n, patches, width]."""
        return self.patch_embed(pixels)

    def build_attention_biases(self, positions: Tensor, dtype: torch.dtype) -> list[Tensor | None]:
        """Return each layer's additive mask, [patches, patches], or None. `positions` is [patches, 2]."""
        return [None] * len(self.blocks)

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        # By channel, since a CUDA graph cannot copy a tensor of constants from the host.
        channels = zip(
            ((pixels + 1) / 2).unbind(1), self.settings.image_mean, self.settings.image_std, strict=True
        )
        return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)


class Mergers(nn.ModuleList):
    """The projector: one of transformers' patch mergers for each level of the tower's output."""

    def __init__(self, grid: int, mergers: Iterable[nn.Module]) -> None:
        super().__init__(mergers)
        self.grid = grid

    def forward(self, *levels: Tensor) -> Tensor:
        """Map `levels`, each [n, patches, vision width], to [n, grid x grid, levels x language width]."""
        tokens = [merger(self._group_patches(level)) for merger, level in zip(self, levels, strict=True)]
        return torch.cat(tokens, dim=-1).unflatten(0, (-1, self.grid**2))

    def _group_patches(self, patches: Tensor) -> Tensor:
        """Return [n x patches, width], in which the patches of each token are consecutive."""
        squares = patches.unflatten(1, (self.grid, MERGE_SIZE, self.grid, MERGE_SIZE)).transpose(2, 3)
        return squares.contiguous().flatten(0, -2)
