"""Tiny checkpoints in each released layout, made by transformers' own models."""

import argparse
import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlavaOnevisionConfig, LlavaOnevisionForConditionalGeneration

from model.config import Cut3rConfig, Prompt
from model.encoders.cut3r.network import Cut3r
from tests.model.tiny import CUT3R, INSTRUCTIONS, SIZES

VISION = SIZES | {"image_size": 44, "patch_size": 8}
"""Five patches per side and four leftover pixels: an odd count with a remainder, like 384 / 14."""
LANGUAGE = SIZES | {"num_key_value_heads": 1, "vocab_size": 400, "rope_theta": 5000.0}
VIDEO_TOKEN_ID = 399
VISION_PREFIX = "model.vision_tower.vision_tower.vision_model."
LAYOUTS = {
    "onevision": {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.vision_tower.": "vision_tower.vision_model.",
        "model.": "",
    },
    "original": {
        "model.language_model.": "model.",
        "model.vision_tower.": VISION_PREFIX,
        "model.multi_modal_projector.linear_1": "model.mm_projector.0",
        "model.multi_modal_projector.linear_2": "model.mm_projector.2",
        "": "",
    },
}


def write_llava(output_directory, layout, tied=False):
    """Write a tiny LLaVA checkpoint in `layout`, and return a transformers model with the same weights."""
    config = LlavaOnevisionConfig(
        vision_config={"model_type": "siglip_vision_model", "vision_use_head": False, **VISION},
        text_config={"model_type": "qwen2", "tie_word_embeddings": tied, **LANGUAGE},
        video_token_index=VIDEO_TOKEN_ID,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    model = LlavaOnevisionForConditionalGeneration(config).eval().requires_grad_(False)
    for parameter in model.parameters():  # So that no norm or bias is at its default.
        parameter += 0.1 * torch.randn_like(parameter)
    tensors = {}
    for name, tensor in model.state_dict().items():
        prefix, stored_prefix = next(pair for pair in LAYOUTS[layout].items() if name.startswith(pair[0]))
        if not (tied and "lm_head" in name):
            tensors[stored_prefix + name.removeprefix(prefix)] = tensor.clone()
    output_directory.mkdir(parents=True, exist_ok=True)
    for shard in 0, 1:
        save_file(
            dict(list(tensors.items())[shard::2]),
            output_directory / f"model-0000{shard + 1}-of-00002.safetensors",
        )
    original_config = LANGUAGE | {
        "model_type": "llava_qwen",
        "mm_vision_tower": "google/siglip",
        "tie_word_embeddings": tied,
    }
    (output_directory / "config.json").write_text(
        json.dumps(original_config) if layout == "original" else config.to_json_string()
    )
    write_tokenizer(output_directory, slow=layout == "original")
    return model


def write_tokenizer(output_directory, slow, extra_control_tokens=()):
    """Byte-level BPE in which each of Qwen2's action texts is one token."""
    tokenizer = Tokenizer(models.BPE())
    control_tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *extra_control_tokens]
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=control_tokens, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*Prompt().actions * 20, *INSTRUCTIONS], trainer)
    if slow:
        tokenizer.model.save(str(output_directory))
        added = {index: {"content": text, "special": True} for index, text in enumerate(control_tokens)}
        (output_directory / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    else:
        tokenizer.save(str(output_directory / "tokenizer.json"))


def write_cut3r(path, settings=None):
    """Write a tiny CUT3R file in the released format, and return its feature weights."""
    torch.manual_seed(0)
    weights = {
        name: 0.2 * torch.randn_like(tensor)
        for name, tensor in Cut3r(Cut3rConfig(weights="", **CUT3R)).state_dict().items()
    }
    extras = {"downstream_head.proj.weight": torch.ones(2), "enc_blocks_ray_map.0.norm1.bias": torch.ones(2)}
    wrapped = {f"module.{name}": tensor for name, tensor in (weights | extras).items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(
        {"model": wrapped, "args": settings or argparse.Namespace(model="ARCroco3DStereo()"), "epoch": 3},
        path,
    )
    return weights
