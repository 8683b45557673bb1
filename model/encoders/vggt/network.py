"""VGGT's feature path (Wang et al., arXiv 2503.11651), used causally. Attribute names are its weights'."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from model.cuda_graphs import EagerExecutor
from model.encoders.cut3r.network import build_grid_positions
from model.layers import Mlp, Rope
from model.preprocess import preprocess_vggt
from model.vggt_config import VggtSizes
from prospect.errors import ProspectError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Attention(nn.Module):
    """Self-attention whose projection is a separate step. With `rotary`, queries and keys are normalized."""

    def __init__(self, width: int, head_count: int, eps: float, rotary: bool) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        if rotary:
            self.q_norm = nn.LayerNorm(width // head_count, eps)
            self.k_norm = nn.LayerNorm(width // head_count, eps)

    def project_qkv(self, x: Tensor, rope: Rope | None) -> tuple[Tensor, Tensor, Tensor]:
        """Map [batch, tokens, width] to queries, keys and values, each [batch, heads, tokens, head size]."""
        query, key, value = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if rope is None:
            return query, key, value
        return rope(self.q_norm(query)), rope(self.k_norm(key)), value

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Map the results of `project_qkv` to the attention output, [batch, tokens, width]."""
        return self.proj(
            functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )


class LayerScale(nn.Module):
    """A learned scale for each channel of a residual branch."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.empty(width))


class VggtLayer(nn.Module):
    """A transformer layer over [batch, tokens, width], in two steps so that InfiniteVGGT can cache keys."""

    def __init__(self, width: int, head_count: int, mlp_ratio: int, eps: float, rotary: bool) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.norm2 = nn.LayerNorm(width, eps)
        self.ls1 = LayerScale(width)
        self.ls2 = LayerScale(width)
        self.attn = Attention(width, head_count, eps, rotary)
        self.mlp = Mlp(width, mlp_ratio * width, width)

    def forward(self, x: Tensor, rope: Rope | None = None) -> Tensor:
        return self.compute_output(x, *self.compute_qkv(x, rope))

    def compute_qkv(self, x: Tensor, rope: Rope | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [batch, heads, tokens, head size]."""
        return self.attn.project_qkv(self.norm1(x), rope)

    def compute_output(self, x: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Apply attention and the MLP to `x`, [batch, tokens, width]."""
        x = x + self.ls1.gamma * self.attn(query, key, value)
        return x + self.ls2.gamma * self.mlp(self.norm2(x))


class PatchEmbedder(nn.Module):
    """DINOv2 with registers."""

    def __init__(self, sizes: VggtSizes) -> None:
        super().__init__()
        width = sizes.embed_dim
        patch_size = sizes.patch_size
        eps = sizes.dino_layer_norm_eps
        self.side = sizes.img_size // patch_size
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, patch_size, patch_size)})
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.register_tokens = nn.Parameter(torch.empty(1, sizes.num_register_tokens, width))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + self.side**2, width))
        self.blocks = nn.ModuleList(
            VggtLayer(width, sizes.dino_num_heads, sizes.mlp_ratio, eps, False)
            for _ in range(sizes.dino_depth)
        )
        self.norm = nn.LayerNorm(width, eps)
        self.colours = nn.Buffer(
            torch.tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None], persistent=False
        )

    def forward(self, images: Tensor) -> Tensor:
        """[n, 3, height, width] in [0, 1] -> [n, rows, columns, width]."""
        (mean, std) = self.colours
        dtype = self.pos_embed.dtype
        patches = self.patch_embed["proj"](((images - mean) / std).to(dtype))
        position_embeddings = self.pos_embed[:, 1:].mT.unflatten(2, (self.side, self.side)).float()
        position_embeddings = functional.interpolate(
            position_embeddings, patches.shape[2:], mode="bicubic", antialias=True
        )
        special_tokens = torch.cat([self.cls_token + self.pos_embed[:, :1], self.register_tokens], dim=1)
        patch_tokens = (patches + position_embeddings.to(dtype)).flatten(2).mT
        x = torch.cat([special_tokens.expand(len(images), -1, -1), patch_tokens], dim=1)
        for layer in self.blocks:
            x = layer(x)
        return self.norm(x[:, special_tokens.shape[1] :]).unflatten(1, patches.shape[2:])


class Vggt(nn.Module):
    """VGGT as a `model.encoders.Network`. A stream's state is its embedded frames so far.

    The global layers have no mask, so one pass over a clip would leak future frames. Each turn therefore
    passes over all frames so far.
    """

    OUT_OF_MEMORY_ADVICE = "set model.spatial.restart_every, or use infinite_vggt, whose memory is bounded"

    def __init__(self, sizes: VggtSizes) -> None:
        super().__init__()
        self.sizes = sizes
        width = sizes.embed_dim
        self.patch_embed = PatchEmbedder(sizes)
        # On the second axis, one for a stream's first frame and one for all later frames.
        self.camera_token = nn.Parameter(torch.empty(1, 2, 1, width))
        self.register_token = nn.Parameter(torch.empty(1, 2, sizes.num_register_tokens, width))
        shape = width, sizes.num_heads, sizes.mlp_ratio, sizes.layer_norm_eps
        self.frame_blocks = nn.ModuleList(VggtLayer(*shape, rotary=True) for _ in range(sizes.depth))
        self.global_blocks = nn.ModuleList(VggtLayer(*shape, rotary=True) for _ in range(sizes.depth))

    def encode_frames(self, frames: Tensor) -> Tensor:
        """[n, height, width, 3] in uint8 -> [n, rows, columns, width]."""
        return self.patch_embed(preprocess_vggt(frames, self.sizes.input_width, self.sizes.patch_size))

    def advance(
        self, encoded: Tensor, states: Sequence[Any], _executor: EagerExecutor
    ) -> tuple[Tensor, list[Any]]:
        """Process each stream's next frame, [streams, rows, columns, width].

        Returns the normalized features, [streams, rows x columns, 2 x width], and the new states. States
        differ in size, so streams are processed one at a time, without CUDA graphs.
        """
        with self._translate_memory_errors(len(states)):
            outputs, next_states = zip(*map(self.step, encoded, states), strict=True)
        patches = torch.stack(outputs)[:, 1 + self.sizes.num_register_tokens :]
        return functional.layer_norm(patches, patches.shape[-1:]), list(next_states)

    def step(self, encoded: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Process one frame, [rows, columns, width]. Returns [tokens, 2 x width] and the new state."""
        frames = encoded[None].clone() if state is None else torch.cat([state, encoded[None]])
        x = self._add_special_tokens(
            frames, is_later_frame=torch.arange(len(frames), device=frames.device).clamp(max=1)
        )
        rope = self._build_rope(encoded)
        global_rope = self._build_rope(encoded, len(frames))
        for index in range(self.sizes.feature_layer + 1):
            frame_tokens = self.frame_blocks[index](x, rope)
            x = self.global_blocks[index](frame_tokens.flatten(0, 1)[None], global_rope).view_as(frame_tokens)
        return torch.cat([frame_tokens[-1], x[-1]], dim=-1), frames

    def _add_special_tokens(self, frames: Tensor, is_later_frame: Tensor | list[int]) -> Tensor:
        """Prepend the camera and register tokens.

        `is_later_frame` is 0 for a stream's first frame, else 1.
        """
        return torch.cat(
            [
                self.camera_token[0, is_later_frame],
                self.register_token[0, is_later_frame],
                frames.flatten(1, 2),
            ],
            1,
        )

    def _build_rope(self, encoded: Tensor, frame_count: int = 1) -> Rope:
        rows, columns, width = encoded.shape
        patches = 1 + build_grid_positions(rows * columns, columns, encoded.device)
        positions = functional.pad(patches, (0, 0, 1 + self.sizes.num_register_tokens, 0))
        return Rope(positions.repeat(frame_count, 1), width // self.sizes.num_heads, self.sizes.rope_base)

    @contextmanager
    def _translate_memory_errors(self, stream_count: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
            raise ProspectError(
                "The spatial encoder ran out of memory. It needs more with each frame of an episode. "
                f"Lower the stage's `batch` (episodes held now: {stream_count}), {self.OUT_OF_MEMORY_ADVICE}."
            ) from None
