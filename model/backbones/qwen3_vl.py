"""Dense Qwen3-VL: a vision tower with DeepStack, and Qwen3 with interleaved 3D rotary positions."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3VLTextConfig, Qwen3VLVisionConfig
from transformers.models.qwen3_vl import modeling_qwen3_vl as modeling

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
from model.qwen_config import Qwen3VlSettings

NAMES = {
    "language.model.": "model.language_model.",
    "language.lm_head.": "lm_head.",
    "vision.tower.patch_embed.": "model.visual.patch_embed.proj.",
    "vision.tower.": "model.visual.",
    "projector.0.": "model.visual.merger.",
}


class Tower(QwenTower):
    """Every layer attends to the whole frame, and a table of learned positions is resized to the patches."""

    def __init__(self, config: ModelConfig) -> None:
        sizes = config.backbone.vision
        vision_config = Qwen3VLVisionConfig(**get_vision_fields(config))
        blocks = (
            Block(sizes, nn.LayerNorm, modeling.Qwen3VLVisionMLP(vision_config))
            for _ in range(sizes.num_hidden_layers)
        )
        rotary = modeling.Qwen3VLVisionRotaryEmbedding(vision_config)
        super().__init__(config, PatchEmbedding(sizes, bias=True), rotary, blocks)
        self.pos_embed = nn.Embedding(self.settings.num_position_embeddings, sizes.hidden_size)

    def embed_patches(self, pixels: Tensor) -> Tensor:
        table_side = math.isqrt(self.pos_embed.num_embeddings)
        # ZeRO-3 gathers a module's weight only while that module is called.
        table = self.pos_embed(torch.arange(table_side**2, device=pixels.device))
        image = table.T.float().unflatten(1, (table_side, table_side))
        resized = functional.interpolate(image[None], self.side, mode="bilinear", align_corners=True)
        return self.patch_embed(pixels) + resized.flatten(2).mT.to(table.dtype)


def _build_projector(config: ModelConfig) -> nn.Module:
    vision_config = Qwen3VLVisionConfig(**get_vision_fields(config))
    mergers = (
        modeling.Qwen3VLVisionPatchMerger(vision_config, use_postshuffle_norm=level > 0)
        for level in range(config.backbone.level_count)
    )
    return Mergers(config.grid, mergers)


def _build_rotary_embedding(config: ModelConfig) -> nn.Module:
    return modeling.Qwen3VLTextRotaryEmbedding(Qwen3VLTextConfig(**get_rotary_fields(config)))


def _read_layout(config: Json) -> Layout | None:
    if config.get("model_type") != "qwen3_vl":
        return None
    layout = build_layout(config, NAMES, language_type="qwen3", vision_activation="gelu_pytorch_tanh")
    deepstack_names = {
        f"projector.{index + 1}.": f"model.visual.deepstack_merger_list.{index}."
        for index, _ in enumerate((layout.vision or {})["deepstack_visual_indexes"])
    }
    return Layout(layout.text, layout.vision, layout.grid, NAMES | deepstack_names)


FAMILY = Family(
    _read_layout,
    _build_projector,
    PROMPT,
    resampling="bicubic",
    final_norm=False,
    settings_class=Qwen3VlSettings,
    tower=Tower,
    read_sizes=functools.partial(read_sizes, Qwen3VlSettings),
    rotary_embedding=_build_rotary_embedding,
)
