"""Qwen2.5-VL: a vision tower with windowed attention, and Qwen2 with 3D rotary positions."""

import functools

import torch
from torch import Tensor, nn
from transformers import Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as modeling

from model.backbones import Family, Json, Layout
from model.backbones.qwen2_5_vl.files import (
    PROMPT,
    build_layout,
    get_rotary_fields,
    get_vision_fields,
    read_sizes,
)
from model.backbones.qwen2_5_vl.tower import Block, Mergers, PatchEmbedding, QwenTower
from model.config import ModelConfig
from model.qwen_config import MERGE_SIZE, Qwen25VlSettings

NAMES = {
    "language.": "",
    "vision.tower.patch_embed.": "visual.patch_embed.proj.",
    "vision.tower.": "visual.",
    "projector.0.": "visual.merger.",
}


class Tower(QwenTower):
    """Most layers attend only within square windows, which start at the frame's top left corner."""

    def __init__(self, config: ModelConfig) -> None:
        sizes = config.backbone.vision
        vision_config = Qwen2_5_VLVisionConfig(**get_vision_fields(config))
        blocks = (
            Block(sizes, modeling.Qwen2_5_VLRMSNorm, modeling.Qwen2_5_VLMLP(vision_config, bias=True))
            for _ in range(sizes.num_hidden_layers)
        )
        rotary = modeling.Qwen2_5_VLVisionRotaryEmbedding(vision_config)
        super().__init__(config, PatchEmbedding(sizes, bias=False), rotary, blocks)
        self._window_side = self.settings.window_size // (MERGE_SIZE * sizes.patch_size) * MERGE_SIZE

    def build_attention_biases(self, positions: Tensor, dtype: torch.dtype) -> list[Tensor | None]:
        windows = positions // self._window_side
        is_masked = (windows[:, None] != windows).any(2)
        bias = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)
        unmasked_layers = self.settings.fullatt_block_indexes
        return [None if index in unmasked_layers else bias for index in range(len(self.blocks))]


def _build_projector(config: ModelConfig) -> nn.Module:
    backbone = config.backbone
    merger = modeling.Qwen2_5_VLPatchMerger(backbone.language.hidden_size, backbone.vision.hidden_size)
    return Mergers(config.grid, [merger])


def _build_rotary_embedding(config: ModelConfig) -> nn.Module:
    text_config = Qwen2_5_VLTextConfig(**get_rotary_fields(config))
    return modeling.Qwen2_5_VLRotaryEmbedding(text_config)  # type: ignore[arg-type]


def _read_layout(config: Json) -> Layout | None:
    if config.get("model_type") != "qwen2_5_vl":
        return None
    return build_layout(config, NAMES, language_type="qwen2", vision_activation="silu")


FAMILY = Family(
    _read_layout,
    _build_projector,
    PROMPT,
    resampling="bicubic",
    final_norm=False,
    settings_class=Qwen25VlSettings,
    tower=Tower,
    read_sizes=functools.partial(read_sizes, Qwen25VlSettings),
    rotary_embedding=_build_rotary_embedding,
)
