"""Equation 5: the vision encoder."""

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from model.backbones import load_family
from model.config import ModelConfig
from model.preprocess import augment_colours, preprocess_siglip


class VisionEncoder(nn.Module):
    """The family's own `tower`, or else SigLIP from transformers. Frames are resized with its filter."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self._sizes = config.backbone.vision
        self._family = load_family(config.backbone.family)
        if self._family.tower:
            self.tower = self._family.tower(config)
            return
        self.siglip = AutoModel.from_config(
            AutoConfig.for_model(
                "siglip_vision_model", vision_use_head=False, **self._sizes.get_fingerprint_fields()
            )
        )
        if not self._family.final_norm:
            self.siglip.post_layernorm = nn.Identity()

    def enable_activation_checkpointing(self) -> None:
        """Recompute each layer's activations in the backward pass instead of storing them."""
        if self._family.tower:
            self.tower.use_checkpointing = True  # type: ignore[assignment]
        else:
            self.siglip.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, frames: Tensor, colour: Tensor | None = None) -> Tensor:
        """Map uint8 [n, height, width, 3] to F^2D, [n, patches, width], followed by any DeepStack levels.

        `colour` holds each frame's parameters for `augment_colours`.
        """
        pixels = preprocess_siglip(frames, self._sizes.image_size, self._family.resampling)
        if colour is not None:
            pixels = augment_colours(pixels, colour)
        if self._family.tower:
            return self.tower(pixels)
        return self.siglip(pixels.to(self.siglip.dtype)).last_hidden_state
