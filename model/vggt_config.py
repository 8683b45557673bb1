"""The sizes of VGGT and InfiniteVGGT, which are one network. The defaults are the released ones."""

from typing import Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from prospect.settings import Settings


class VggtSizes(Settings):
    """The sizes of the `vggt` and `infinite_vggt` spatial encoders."""

    img_size: PositiveInt = 518
    """Image side in pixels for which VGGT's position embeddings were trained."""
    frame_width: PositiveInt | None = None
    """Width in pixels to which frames are scaled for VGGT. It defaults to `img_size`."""
    patch_size: PositiveInt = 14
    """Side in pixels of one VGGT patch."""
    embed_dim: PositiveInt = 1024
    """Hidden width of VGGT. Its output features are twice as wide."""
    dino_depth: PositiveInt = 24
    """Number of layers in VGGT's DINOv2 patch embedder."""
    dino_num_heads: PositiveInt = 16
    """Number of attention heads in VGGT's DINOv2 patch embedder."""
    depth: PositiveInt = 24
    """Number of VGGT layer pairs, each a frame layer and a global layer."""
    layer: NonNegativeInt | None = None
    """Zero-based index of the VGGT layer pair whose output is the feature. It defaults to the last."""
    num_heads: PositiveInt = 16
    """Number of attention heads in VGGT's frame and global layers."""
    num_register_tokens: PositiveInt = 4
    """Number of VGGT register tokens per frame."""
    mlp_ratio: PositiveInt = 4
    """Ratio of MLP width to hidden width in VGGT's layers."""
    rope_base: float = 100.0
    """Base of VGGT's rotary position embedding."""
    dino_layer_norm_eps: float = 1e-6
    """Epsilon of the layer norms in VGGT's DINOv2 patch embedder."""
    layer_norm_eps: float = 1e-5
    """Epsilon of the layer norms in VGGT's frame and global layers."""
    total_budget: PositiveInt = 1_200_000
    """Maximum number of tokens that InfiniteVGGT caches per stream, summed over its layers."""
    budget_temperature: PositiveFloat = 0.5
    """Temperature of the softmax that divides InfiniteVGGT's token budget among its layers."""

    @property
    def input_width(self) -> int:
        """Width in pixels of the network's input."""
        return self.frame_width or self.img_size

    @property
    def feature_layer(self) -> int:
        """Index of the layer pair whose output is the feature."""
        return self.depth - 1 if self.layer is None else self.layer

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.embed_dim % (4 * self.num_heads) or self.embed_dim % self.dino_num_heads:
            raise ValueError("embed_dim must be a multiple of 4 x num_heads and of dino_num_heads")
        if self.img_size % self.patch_size or self.input_width % self.patch_size:
            raise ValueError("img_size and frame_width must be multiples of patch_size")
        if self.feature_layer >= self.depth:
            raise ValueError("layer must be less than depth")
        return self
