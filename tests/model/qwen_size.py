"""The configurations of released Qwen-VL models, which need no weights."""

from model.backbones import load_family
from model.config import ModelConfig

FULL_SIZE_CONFIGS = {
    "qwen2_5_vl": {  # The 7B model.
        "model_type": "qwen2_5_vl",
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "vision_config": {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "out_hidden_size": 3584,
        },
    },
    "qwen3_vl": {  # The 4B model.
        "model_type": "qwen3_vl",
        "text_config": {
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "vocab_size": 151936,
            "rope_theta": 5e6,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_interleaved": True,
                "mrope_section": [24, 20, 20],
            },
        },
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "out_hidden_size": 2560,
            "deepstack_visual_indexes": [5, 11, 17],
        },
        "tie_word_embeddings": True,
    },
}


def build_full_size_config(family_name, **fields):
    """Return the model of `FULL_SIZE_CONFIGS[family_name]` with random weights, and its layout."""
    family = load_family(family_name)
    layout = family.layout(FULL_SIZE_CONFIGS[family_name])
    backbone = {"weights": "random", "family": family_name, **family.read_sizes(layout, {}, 14)}
    return ModelConfig(
        backbone=backbone, spatial={"weights": "random"}, prompt=family.prompt, **fields
    ), layout
