"""Tiny Qwen-VL checkpoints in the released layouts, made by transformers' own models."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.model.released import write_tokenizer

IMAGE_TOKEN_ID = 399
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 400,
    "rope_theta": 50.0,  # So low that every frequency, and thus every axis, affects the logits.
    "bos_token_id": 0,
    "eos_token_id": 2,
}
VISION = {
    "depth": 3,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
}
CONFIGS = {
    "qwen2_5_vl": {
        "model_type": "qwen2_5_vl",
        **TEXT,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        # Windows of 2 x 2 tokens leave partial ones in a grid of 3 x 3, as 4 x 4 do in 14 x 14.
        "vision_config": VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
        "image_token_id": IMAGE_TOKEN_ID,
        "tie_word_embeddings": False,
    },
    "qwen3_vl": {
        "model_type": "qwen3_vl",
        "text_config": TEXT
        | {
            "head_dim": 24,
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 3, 3]},
        },
        "vision_config": VISION
        | {"model_type": "qwen3_vl", "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]},
        "image_token_id": IMAGE_TOKEN_ID,
        "tie_word_embeddings": True,
    },
}
"""Each family's `config.json`, structured as released: Qwen2.5-VL's has no `text_config`."""
PREPROCESSOR = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5], "patch_size": 4}


def build_reference_model(config):
    return AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(config)))


def write_qwen(output_directory, family):
    """Write a tiny checkpoint of `family`, and return a transformers model with the same weights."""
    torch.manual_seed(0)
    model = build_reference_model(CONFIGS[family]).eval().requires_grad_(False)
    for parameter in model.parameters():  # So that no norm or bias is at its default.
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(output_directory)
    (output_directory / "config.json").write_text(json.dumps(CONFIGS[family]))
    (output_directory / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    write_tokenizer(output_directory, slow=False, extra_control_tokens=["<|vision_start|>", "<|vision_end|>"])
    return model
