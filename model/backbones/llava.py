"""LLaVA-Video and StreamVLN in their original layout, and LLaVA-OneVision in transformers' layout."""

from torch import Tensor
from torch.nn import functional

from model.backbones import Family, Json, Layout, require_config_values
from model.config import ModelConfig
from model.layers import Mlp


class Projector(Mlp):
    """An MLP and bilinear pooling: [frames, patches, vision width] -> [frames, grid x grid, width]."""

    def __init__(self, config: ModelConfig) -> None:
        vision = config.backbone.vision
        width = config.backbone.language.hidden_size
        super().__init__(vision.hidden_size, width, width)
        self.side = vision.side
        self.grid = config.grid

    def forward(self, patches: Tensor) -> Tensor:
        image = super().forward(patches).mT.unflatten(2, (self.side, self.side))
        return functional.interpolate(image, self.grid, mode="bilinear").flatten(2).mT


def _halve_side(side: int) -> int:
    return (side + 1) // 2


def _read_layout(config: Json) -> Layout | None:
    if config.get("model_type") == "llava_onevision":
        require_config_values(
            config,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
            projector_hidden_act="gelu",
        )
        vision_prefix = "vision_tower.vision_model."
        names = {
            "language.": "language_model.",
            "vision.siglip.": vision_prefix,
            "projector.fc": "multi_modal_projector.linear_",
        }
        unused = "image_newline", f"{vision_prefix}post_layernorm.", f"{vision_prefix}head."
        return Layout(config["text_config"], config["vision_config"], _halve_side, names, unused)
    # StreamVLN renames the architecture. Any language model but Qwen2 fails on its weights' names.
    if "mm_vision_tower" in config:
        require_config_values(
            config, mm_projector_type="mlp2x_gelu", mm_spatial_pool_mode="bilinear", mm_spatial_pool_stride=2
        )
        vision_prefix = "model.vision_tower.vision_tower.vision_model."
        names = {
            "language.": "",
            "vision.siglip.": vision_prefix,
            "projector.fc1": "model.mm_projector.0",
            "projector.fc2": "model.mm_projector.2",
        }
        unused = "model.image_newline", f"{vision_prefix}post_layernorm.", f"{vision_prefix}head."
        return Layout(config | {"model_type": "qwen2"}, None, _halve_side, names, unused)
    return None


FAMILY = Family(_read_layout, Projector, prompt={}, resampling="bicubic", final_norm=False)
