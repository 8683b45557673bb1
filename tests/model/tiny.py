"""A small model with the paper's window, keyframes, queries and prompt."""

import numpy as np
import torch

from model.agent import Agent
from model.batch import Example, collate_examples
from model.card import Card
from model.config import ModelConfig
from model.loading.checkpoint import save_checkpoint
from model.loading.initialization import (
    init_policy,
    init_predictors,
    init_prompt_builder,
    init_spatial_encoder,
    init_teachers,
)
from model.modules.training_model import TrainingModel
from prospect.actions import MOVES
from prospect.embodiment import Embodiment

INSTRUCTIONS = [
    "Turn left and stop at the red sofa.",
    "Walk past the table, then go up the hall and wait there.",
]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
CUT3R = {
    "enc_embed_dim": 16,
    "enc_depth": 1,
    "enc_num_heads": 2,
    "dec_embed_dim": 16,
    "dec_depth": 2,
    "dec_num_heads": 2,
    "state_dec_num_heads": 1,
    "state_size": 6,
    "local_mem_size": 3,
}
VGGT = dict.fromkeys(["dino_depth", "dino_num_heads", "depth", "num_heads"], 2) | {
    "img_size": 32,
    "patch_size": 8,
    "embed_dim": 16,
    "total_budget": 120,
}
QWEN_FIELDS = {
    family: {
        "backbone": {
            "weights": "random",
            "family": family,
            "settings": settings,
            "vision": SIZES | {"image_size": 24, "patch_size": 4},
            "language": SIZES | {"num_key_value_heads": 1, "vocab_size": 96} | language,
        },
        "grid": 3,
    }
    for family, settings, language in [
        ("qwen2_5_vl", {"mrope_section": [2, 3, 3], "window_size": 16, "fullatt_block_indexes": [1]}, {}),
        (
            "qwen3_vl",
            {"mrope_section": [6, 3, 3], "num_position_embeddings": 25, "deepstack_visual_indexes": [0]},
            {"model_type": "qwen3", "head_dim": 24},
        ),
    ]
}
"""The `fields` of a small model of each Qwen-VL family."""


def build_config(spatial=(), **fields):
    return ModelConfig(
        **{
            "backbone": {
                "weights": "random",
                "vision": SIZES | {"image_size": 24, "patch_size": 8},
                "language": SIZES | {"num_key_value_heads": 1, "vocab_size": 96},
            },
            "spatial": CUT3R | {"weights": "random", "image_size": 64, "vggt": VGGT} | dict(spatial),
            "fusion": {"head_size": 16},
            "prediction": {"heads": 2, "head_size": 8},
            "grid": 2,
            "precision": "float32",
        }
        | fields
    )


def generate_frames(count, seed=0):
    blocks = np.random.default_rng(seed).integers(256, size=(count, 3, 4, 3), dtype=np.uint8)
    return blocks.repeat(10, axis=1).repeat(10, axis=2)


def generate_chunks(count, seed=0):
    return [
        tuple(MOVES[index] for index in row)
        for row in np.random.default_rng(seed).integers(3, size=(count, 4))
    ]


class TinyModel:
    """All modules of a small model: `config`, or else a random one with `fields` as in `build_config`."""

    def __init__(self, config=None, **fields):
        self.config = config or build_config(**fields)
        self.prompt_builder = init_prompt_builder(self.config, INSTRUCTIONS)
        self.teachers = init_teachers(self.config)
        self.policy = init_policy(self.config)
        self.spatial = init_spatial_encoder(self.config)
        if self.config.fusion.form == "residual" and self.config.backbone.is_random:
            # A zero output projection would hide every bug in the spatial path.
            torch.nn.init.normal_(
                self.policy.fusion.out.weight, std=0.3, generator=torch.Generator().manual_seed(0)
            )
        self.training_model = TrainingModel(self.config, self.policy, init_predictors(self.config))

    def build_agent(self, executor=None):
        return Agent(self.policy, self.spatial, self.prompt_builder, executor)

    def build_windows(self, instruction, images, executed, expert, key=None):
        """Return an episode's training examples. `images` has one more frame than there are turns."""
        images = torch.from_numpy(images)
        latents = dict(
            zip(("semantic", "spatial"), next(self.teachers.encode_sequences([images])), strict=True)
        )
        return [
            Example.from_recording(
                self.config,
                self.prompt_builder.build_window_sample(instruction, turns, executed, expert),
                turns,
                lambda indices: images[indices],
                lambda column, indices: latents[column][indices],
                key=key,
            )
            for turns in self.config.split_windows(len(executed))
        ]

    def save_checkpoint(self, checkpoint_directory, edit=lambda tensors: tensors):
        tensors = self.training_model.state_dict() | self.spatial.state_dict(prefix="spatial.")
        save_checkpoint(
            checkpoint_directory,
            Card.from_model(self.config, Embodiment()),
            self.prompt_builder.tokenizer,
            edit(tensors),
        )

    def compute_losses(self, rows):
        return self.training_model(collate_examples(rows, 1.0, 1.0))
