"""SmolVLM, with each frame as one tile."""

from torch import Tensor, nn

from model.backbones import Family, Json, Layout
from model.config import ModelConfig

FRAME_TEMPLATE = "<fake_token_around_image><global-img>{frame}<fake_token_around_image>"
PROMPT = {
    "opening": "<|im_start|>User: You steer a robot. Answer each view with up to four of the words "
    "forward, left, right and stop. The route is: {instruction}\n",
    "observation": f"{FRAME_TEMPLATE}<end_of_utterance>\nAssistant:",
    "closing": "<end_of_utterance>\nUser:",
    "actions": (" stop", " forward", " left", " right"),  # Its tokenizer splits the arrows.
    "chat_opening": "<|im_start|>User:",
    "chat_frame": FRAME_TEMPLATE,
    "question": "{question}<end_of_utterance>\nAssistant:",
}


class Projector(nn.Module):
    """Pixel shuffle and projection: [frames, patches, vision width] -> [frames, grid x grid, width]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        vision = config.backbone.vision
        self.grid = config.grid
        self.block_side = vision.side // config.grid
        self.proj = nn.Linear(
            vision.hidden_size * self.block_side**2, config.backbone.language.hidden_size, bias=False
        )

    def forward(self, patches: Tensor) -> Tensor:
        blocks = patches.unflatten(1, (self.grid, self.block_side, self.grid, self.block_side)).transpose(
            2, 3
        )
        return self.proj(blocks.flatten(3).flatten(1, 2))


def _read_layout(config: Json) -> Layout | None:
    if config.get("model_type") not in ("idefics3", "smolvlm"):
        return None
    names = {
        "language.model.": "model.text_model.",
        "language.lm_head.": "lm_head.",
        "vision.siglip.": "model.vision_model.",
        "projector.": "model.connector.modality_projection.",
    }
    vision = config["vision_config"] | {"model_type": "idefics3_vision"}
    return Layout(config["text_config"], vision, lambda side: side // config["scale_factor"], names)


FAMILY = Family(_read_layout, Projector, PROMPT, resampling="lanczos", final_norm=True)
