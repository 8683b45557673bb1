"""`model.backbone.settings` of the Qwen-VL families. This module does not import torch."""

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from prospect.settings import Settings

MERGE_SIZE = 2
"""Side of the square of patches that a merger maps to one token."""


class QwenVlSettings(Settings):
    """What both generations have. Fields are named as in the files from which they are read."""

    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Mean that is subtracted from each colour channel, for values in [0, 1]."""
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    """Standard deviation by which each colour channel is then divided."""
    mrope_section: tuple[PositiveInt, PositiveInt, PositiveInt] = (24, 20, 20)
    """Numbers of the language model's rotary frequencies that encode time, row and column."""

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        """Indices of the vision layers whose outputs are added to the language model's first layers'."""
        return ()


class Qwen25VlSettings(QwenVlSettings):
    """Qwen2.5-VL's settings. The defaults are those of its 3B and 7B models."""

    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    mrope_section: tuple[PositiveInt, PositiveInt, PositiveInt] = (16, 24, 24)
    window_size: PositiveInt = 112
    """Side in pixels of the vision encoder's attention windows."""
    fullatt_block_indexes: tuple[NonNegativeInt, ...] = (7, 15, 23, 31)
    """Indices of the vision layers that attend to the whole frame."""


class Qwen3VlSettings(QwenVlSettings):
    """Qwen3-VL's settings. The defaults are those of its 4B model."""

    num_position_embeddings: PositiveInt = 2304
    """Number of entries in the vision encoder's square table of position embeddings."""
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (5, 11, 17)
    """Indices of the vision layers that feed DeepStack, in increasing order."""

    @field_validator("deepstack_visual_indexes")
    @classmethod
    def _require_increasing_indices(cls, indices: tuple[int, ...]) -> tuple[int, ...]:
        if list(indices) != sorted(set(indices)):
            raise ValueError("must be in increasing order")
        return indices

    @property
    def deepstack_layers(self) -> tuple[int, ...]:
        return self.deepstack_visual_indexes


QWEN_SETTINGS_CLASSES: dict[str, type[QwenVlSettings]] = {
    "qwen2_5_vl": Qwen25VlSettings,
    "qwen3_vl": Qwen3VlSettings,
}
"""The settings class of each family."""
