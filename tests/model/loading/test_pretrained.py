import json
import os

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoProcessor

from model.agent import Agent
from model.backbones import load_family
from model.config import ModelConfig
from model.encoders.cut3r.files import read_cut3r
from model.loading import initialization
from model.loading.weights import get_parameter_shapes
from model.modules.policy import Policy
from model.preprocess import preprocess_siglip
from model.tokens.prompt_builder import PlaceholderToken
from prospect.errors import InputError
from tests.model.released import VIDEO_TOKEN_ID, VISION, VISION_PREFIX, write_cut3r, write_llava
from tests.model.tiny import CUT3R, INSTRUCTIONS, generate_frames
from tests.support import DATA, download_smolvlm

SPATIAL = CUT3R | {"weights": "random", "image_size": 64}


def resolve_config(source, **backbone):
    config = ModelConfig(backbone={"weights": str(source), **backbone}, spatial=SPATIAL, precision="float32")
    return initialization.resolve_backbone_config(config)


def run_first_turn(config, frame):
    """Return the untrained agent's logits for the first action, its input tokens and its prompt builder."""
    prompt_builder = initialization.init_prompt_builder(config, [])
    agent = Agent(
        initialization.init_policy(config), initialization.init_spatial_encoder(config), prompt_builder
    )
    tree = prompt_builder.build_turn_input(INSTRUCTIONS[0], 0, 0, ())
    (decision,) = agent.step([agent.start(INSTRUCTIONS[0])], frame[None])
    return torch.from_numpy(decision.logits[0]), torch.tensor(tree.tokens[: tree.tip + 1]), prompt_builder


@pytest.mark.parametrize(("layout", "tied"), [("original", False), ("onevision", False), ("onevision", True)])
def test_llava_layout_logits_match_transformers(tmp_path, layout, tied):
    reference = write_llava(tmp_path, layout, tied)
    frame = generate_frames(1)[0]
    config = resolve_config(tmp_path, **({"vision": VISION} if layout == "original" else {}))
    logits, tokens, prompt_builder = run_first_turn(config, frame)
    assert (config.grid, config.backbone.language.rope_theta) == (3, 5000)
    assert tokens[0] == prompt_builder.tokenizer.token_to_id("<|im_start|>")

    pixels = preprocess_siglip(torch.from_numpy(frame)[None], VISION["image_size"])
    video_features = reference.model.get_video_features(pixels[None]).pooler_output
    video = video_features.flatten(0, -2)[:9]  # Drop the newline token.
    embeddings = reference.get_input_embeddings()(tokens.where(tokens >= 0, VIDEO_TOKEN_ID))
    embeddings[tokens == PlaceholderToken.FRAME] = video
    assert_close(
        logits,
        reference(inputs_embeds=embeddings[None]).logits[0, -1, prompt_builder.actions],
        atol=1e-5,
        rtol=0,
    )


@pytest.mark.parametrize("layout", ["original", "onevision"])
def test_policy_full_size_has_llava_video_keys(layout):
    language = {"embed_tokens.weight": [152064, 3584], "norm.weight": [3584]}
    for index in range(28):
        layer = {
            f"self_attn.{kind}_proj.weight": [rows, 3584]
            for kind, rows in zip("qkvo", [3584, 512, 512, 3584], strict=True)
        }
        layer |= {
            f"self_attn.{kind}_proj.bias": [rows] for kind, rows in zip("qkv", [3584, 512, 512], strict=True)
        }
        layer |= {f"mlp.{kind}_proj.weight": [18944, 3584] for kind in ("gate", "up")} | {
            "mlp.down_proj.weight": [3584, 18944]
        }
        layer |= {f"{kind}_layernorm.weight": [3584] for kind in ("input", "post_attention")}
        language |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    weights_with_bias = {"embeddings.patch_embedding": [1152, 3, 14, 14]}
    for index in range(26):
        layer = {f"self_attn.{kind}_proj": [1152, 1152] for kind in ("q", "k", "v", "out")}
        layer |= {
            "layer_norm1": [1152],
            "layer_norm2": [1152],
            "mlp.fc1": [4304, 1152],
            "mlp.fc2": [1152, 4304],
        }
        weights_with_bias |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}

    is_original = layout == "original"
    text = "" if is_original else "language_model."
    vision_prefix = VISION_PREFIX if is_original else "vision_tower.vision_model."
    projector = (
        ["model.mm_projector.0", "model.mm_projector.2"]
        if is_original
        else [f"multi_modal_projector.linear_{index}" for index in (1, 2)]
    )
    weights_with_bias = {vision_prefix + name: shape for name, shape in weights_with_bias.items()} | dict(
        zip(projector, [[3584, 1152], [3584, 3584]], strict=True)
    )
    expected = {f"{text}model.{name}": shape for name, shape in language.items()}
    expected |= {
        f"{text}lm_head.weight": [152064, 3584],
        f"{vision_prefix}embeddings.position_embedding.weight": [729, 1152],
    }
    expected |= {f"{name}.weight": shape for name, shape in weights_with_bias.items()}
    expected |= {f"{name}.bias": shape[:1] for name, shape in weights_with_bias.items()}

    stored_config = (
        {"mm_vision_tower": "siglip"}
        if is_original
        else {"model_type": "llava_onevision", "text_config": {}, "vision_config": {}}
    )
    get_stored_name = load_family("llava").layout(stored_config).get_stored_name
    actual_shapes = get_parameter_shapes(
        Policy, ModelConfig(backbone={"weights": "random"}, spatial={"weights": "random"})
    )
    assert {
        get_stored_name(name): shape
        for name, shape in actual_shapes.items()
        if not name.startswith("fusion.")
    } == expected


@pytest.fixture
def backbone_directory(tmp_path):
    write_llava(tmp_path, "onevision")
    return tmp_path


def edit_shard(backbone_directory, edit):
    shard = backbone_directory / "model-00001-of-00002.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    name = max(name for name in tensors if name.startswith("language_model.model.layers"))
    edit(tensors, name)
    save_file(tensors, shard)
    return name


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, name: tensors.pop(name), "{} is missing"),
        (lambda tensors, name: tensors.update({name: torch.ones(5)}), r"{} is \[5\], not"),
        (lambda tensors, name: tensors.update({f"{name}2": torch.ones(5)}), "{}2 is not part of the model"),
    ],
)
def test_resolve_backbone_invalid_tensor_reports_stored_name(backbone_directory, edit, message):
    name = edit_shard(backbone_directory, edit)
    with pytest.raises(InputError, match=message.format(name)):
        resolve_config(backbone_directory)


def test_resolve_backbone_changed_weights_raises_checksum_error(backbone_directory):
    stored = ModelConfig.model_validate_json(resolve_config(backbone_directory).model_dump_json())
    assert initialization.resolve_backbone_config(stored) == stored
    edit_shard(backbone_directory, lambda tensors, name: tensors[name].add_(1))
    assert resolve_config(backbone_directory).get_teacher_identity() != stored.get_teacher_identity()
    with pytest.raises(InputError, match="checksum"):
        initialization.resolve_backbone_config(stored)


def test_resolve_backbone_unsupported_variant_raises(backbone_directory):
    config = json.loads((backbone_directory / "config.json").read_text())
    (backbone_directory / "config.json").write_text(json.dumps(config | {"vision_feature_layer": -2}))
    with pytest.raises(InputError, match="vision_feature_layer = -2"):
        resolve_config(backbone_directory)


def test_resolve_backbone_unusable_files_raises_without_fallback(backbone_directory):
    with pytest.raises(InputError, match="not a directory"):
        resolve_config(backbone_directory / "absent")
    for content, cause in ("version https://git-lfs.github.com", "LFS pointer"), ("cut", "not a valid"):
        (backbone_directory / "model-00001-of-00002.safetensors").write_text(content)
        with pytest.raises(InputError, match=cause):
            resolve_config(backbone_directory)
    for shard in backbone_directory.glob("*.safetensors"):
        shard.rename(shard.with_suffix(".bin"))
    with pytest.raises(InputError, match="Pickled weights are not read"):
        resolve_config(backbone_directory)


@pytest.mark.parametrize(
    "settings", [None, OmegaConf.create({"model": "ARCroco3DStereo()", "sizes": [1, {"a": 2}]})]
)
def test_init_spatial_encoder_released_cut3r_format_loads_weights(tmp_path, settings):
    path = tmp_path / "cut3r.pth"
    weights = write_cut3r(path, settings)
    config = ModelConfig(
        backbone={"weights": "random"}, spatial=SPATIAL | {"weights": str(path)}, precision="float32"
    )
    assert_close(
        initialization.init_spatial_encoder(initialization.resolve_spatial_config(config)).cut3r.state_dict(),
        weights,
        atol=0,
        rtol=0,
    )
    with pytest.raises(InputError, match=r"enc_blocks\.1\.norm1\.weight is missing"):
        initialization.resolve_spatial_config(config.copy_with_overrides({"spatial": {"enc_depth": 2}}))


def test_read_cut3r_pickled_code_raises_without_running_it(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cut3r(tmp_path / "cut3r.pth", Code())
    with pytest.raises(InputError, match="mkdir"):
        read_cut3r(tmp_path / "cut3r.pth")
    assert not (tmp_path / "ran").exists()


def test_read_cut3r_truncated_file_reports_path(tmp_path):
    path = tmp_path / "cut3r.pth"
    write_cut3r(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"cut3r\.pth is not a valid CUT3R checkpoint"):
        read_cut3r(path)


@pytest.mark.integration
@torch.no_grad()
def test_smolvlm_released_weights_match_transformers():
    name = download_smolvlm()
    reference = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    config = resolve_config(name)
    image = Image.open(DATA / "habitat/frames/0.png").convert("RGB")
    frame = torch.tensor(np.array(image))
    logits, tokens, prompt_builder = run_first_turn(config, frame.numpy())
    tokens = tokens.where(tokens != PlaceholderToken.FRAME, reference.config.image_token_id)

    # The tokens are those that its processor makes of the same prompt.
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False, size={"longest_edge": 512})
    text = config.prompt.opening.format(instruction=INSTRUCTIONS[0]) + "<image><end_of_utterance>\nAssistant:"
    assert processor(text=text, images=[image], add_special_tokens=False).input_ids == [tokens.tolist()]

    pixels = preprocess_siglip(frame[None], 512, "lanczos")
    pillow = torch.tensor(np.array(image.resize((512, 512), Image.Resampling.LANCZOS))).permute(2, 0, 1)
    assert ((pixels[0] + 1) * 127.5 - pillow).abs().mean() < 0.01
    expected = reference(input_ids=tokens[None], pixel_values=pixels[None]).logits[
        0, -1, prompt_builder.actions
    ]
    assert_close(logits, expected, atol=1e-4, rtol=0)

    ((semantic, _),) = initialization.init_teachers(config).encode_sequences([frame[None]])
    patches = reference.model.vision_model(pixels).last_hidden_state.mT.unflatten(2, (32, 32))
    assert_close(semantic, functional.avg_pool2d(patches, 4).flatten(2).mT, atol=1e-4, rtol=0)
