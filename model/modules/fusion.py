"""Equation 8: SigLIP's tokens query CUT3R's."""

from torch import Tensor, nn

from model.config import FusionConfig
from model.layers import ZeroLinear, compute_attention


class Fusion(nn.Module):
    """Cross-attention from semantic to spatial features.

    The residual form adds the result to SigLIP's tokens through a projection that starts at zero, so an
    untrained policy equals its backbone. The literal form has one head, no norm and no residual.
    """

    def __init__(self, config: FusionConfig, semantic_width: int, spatial_width: int) -> None:
        super().__init__()
        is_residual = config.form == "residual"
        self.head_count = max(semantic_width // config.head_size, 1) if is_residual else 1
        attention_width = self.head_count * config.head_size if is_residual else semantic_width
        self.norm = nn.LayerNorm(semantic_width) if is_residual else nn.Identity()
        self.w_q = nn.Linear(semantic_width, attention_width, bias=False)
        self.w_k = nn.Linear(spatial_width, attention_width, bias=False)
        self.w_v = nn.Linear(spatial_width, attention_width, bias=False)
        self.out = ZeroLinear(attention_width, semantic_width) if is_residual else None

    def forward(self, semantic: Tensor, spatial: Tensor) -> Tensor:
        """Map F^2D, [n, patches, width], and F^3D, [n, tokens, any width], to F^fuse, shaped like F^2D."""
        fused = compute_attention(
            self.w_q(self.norm(semantic)), self.w_k(spatial), self.w_v(spatial), self.head_count
        )
        return fused if self.out is None else semantic + self.out(fused)
