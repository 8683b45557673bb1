"""Pre-norm transformer layers for CUT3R and the predictors. Attribute names are those of CUT3R's weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Rope:
    """2D rotary position embedding for `positions`, [tokens, 2] as (y, x). Positions may be negative."""

    def __init__(self, positions: Tensor, head_size: int, base: float) -> None:
        quarter = head_size // 4
        frequencies = base ** -(torch.arange(quarter, device=positions.device) / quarter)
        angles = positions[:, :, None] * frequencies
        self._cos = angles.cos()
        self._sin = angles.sin()

    def __call__(self, heads: Tensor) -> Tensor:
        """Rotate `heads`, [batch, heads, tokens, head size]. The arithmetic is always in float32."""
        u, value = heads.float().unflatten(-1, (2, 2, -1)).unbind(-2)
        rotated = torch.stack([u * self._cos - value * self._sin, value * self._cos + u * self._sin], dim=-2)
        return rotated.flatten(-3).to(heads.dtype)


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_count: int,
    query_rope: Rope | None = None,
    key_rope: Rope | None = None,
) -> Tensor:
    """Multi-head attention. All tensors are [batch, tokens, width], and the output is shaped like `query`."""
    query, key, value = (x.unflatten(-1, (head_count, -1)).transpose(1, 2) for x in (query, key, value))
    if query_rope is not None and key_rope is not None:
        query = query_rope(query)
        key = key_rope(key)
    return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    """Multi-head self-attention over [batch, tokens, width], with optional rotary positions."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, rope: Rope | None) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return self.proj(compute_attention(query, key, value, self.head_count, rope, rope))


class CrossAttention(nn.Module):
    """Attention from `x`, [batch, tokens, width], to `context`, [batch, context tokens, width]."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.projq = nn.Linear(width, width)
        self.projk = nn.Linear(width, width)
        self.projv = nn.Linear(width, width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, context: Tensor, rope: Rope | None, context_rope: Rope | None) -> Tensor:
        query = self.projq(x)
        key = self.projk(context)
        value = self.projv(context)
        return self.proj(compute_attention(query, key, value, self.head_count, rope, context_rope))


class Mlp(nn.Module):
    """A two-layer GELU network from [..., input_width] to [..., output_width]."""

    def __init__(self, input_width: int, hidden_width: int, output_width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(input_width, hidden_width)
        self.fc2 = nn.Linear(hidden_width, output_width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class CastingLayerNorm(nn.LayerNorm):
    """Converts its input to its weights' dtype, so that a residual stream can have a wider one."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class EncoderLayer(nn.Module):
    """Self-attention and an MLP over [batch, tokens, width]."""

    def __init__(self, width: int, head_count: int, mlp_ratio: int = 4, eps: float = 1e-6) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps)
        self.norm2 = nn.LayerNorm(width, eps)
        self.attn = SelfAttention(width, head_count)
        self.mlp = Mlp(width, mlp_ratio * width, width)

    def forward(self, x: Tensor, rope: Rope | None = None) -> Tensor:
        x = x + self.attn(self.norm1(x), rope)
        return x + self.mlp(self.norm2(x))


class DecoderLayer(nn.Module):
    """Self-attention, cross-attention to `context` and an MLP over [batch, tokens, width]."""

    def __init__(self, width: int, head_count: int, mlp_ratio: int = 4, eps: float = 1e-6) -> None:
        super().__init__()
        self.norm1 = CastingLayerNorm(width, eps)
        self.norm2 = CastingLayerNorm(width, eps)
        self.norm3 = CastingLayerNorm(width, eps)
        self.norm_y = CastingLayerNorm(width, eps)
        self.attn = SelfAttention(width, head_count)
        self.cross_attn = CrossAttention(width, head_count)
        self.mlp = Mlp(width, mlp_ratio * width, width)

    def forward(
        self, x: Tensor, context: Tensor, rope: Rope | None = None, context_rope: Rope | None = None
    ) -> Tensor:
        x = x + self.attn(self.norm1(x), rope)
        x = x + self.cross_attn(self.norm2(x), self.norm_y(context), rope, context_rope)
        return x + self.mlp(self.norm3(x))


class ZeroLinear(nn.Linear):
    """A linear layer that `init_parameter` initializes to zero."""
