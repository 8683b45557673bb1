"""Qwen2.5-VL and Qwen3-VL against transformers' own models, image processor and position IDs."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from safetensors import safe_open
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from transformers import Qwen2VLImageProcessorPil

from model.agent import Agent
from model.batch import Example
from model.config import ModelConfig
from model.cost import CostModel
from model.loading import initialization
from model.loading.weights import get_parameter_shapes
from model.modules.policy import Policy
from model.quantise import build_quantised_agent
from prospect.embodiment import Camera
from prospect.errors import InputError
from tests.model.cpu_graphs import CompilingExecutor, CpuGraphExecutor, run_stream_batch
from tests.model.qwen_size import FULL_SIZE_CONFIGS, build_full_size_config
from tests.model.released_qwen import CONFIGS, IMAGE_TOKEN_ID, PREPROCESSOR, build_reference_model, write_qwen
from tests.model.test_agent import run_episode
from tests.model.tiny import INSTRUCTIONS, QWEN_FIELDS, TinyModel, build_config, generate_chunks

GRID = 3
TURN_COUNT = 5
FRAMES = np.random.default_rng(0).integers(256, size=(TURN_COUNT + 1, 24, 24, 3), dtype=np.uint8)
EXECUTED = generate_chunks(TURN_COUNT)
EXPERT = [*EXECUTED[:1], *generate_chunks(TURN_COUNT - 1, seed=1)]
STORED_PREFIXES = {
    "qwen2_5_vl": {"model.language_model.": "model.", "model.visual.": "visual.", "lm_head.": "lm_head."},
    "qwen3_vl": {prefix: prefix for prefix in ("model.language_model.", "model.visual.", "lm_head.")},
}
"""The prefix in the released files of each prefix of transformers' parameter names."""
each_family = pytest.mark.parametrize("family", CONFIGS)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each family's directory and reference model."""
    root = tmp_path_factory.mktemp("qwen")
    return {family: (root / family, write_qwen(root / family, family)) for family in CONFIGS}


def resolve_config(directory, **fields):
    fields = {"backbone": {"weights": str(directory)}, "grid": GRID, "window": 3, "keyframes": 2} | fields
    return initialization.resolve_backbone_config(build_config(**fields))


def process_frames(frames):
    return Qwen2VLImageProcessorPil(do_resize=False, **PREPROCESSOR)(list(frames), return_tensors="pt")


def compute_reference_logits(reference, tokens, frames, pooled_count=0):
    """Run transformers on `tokens`. The first `pooled_count` of `frames` are each averaged into one token."""
    input_ids = torch.tensor([tokens])
    is_image = input_ids < 0
    images = process_frames(frames)
    grids = images.image_grid_thw.clone()
    grids[:pooled_count, 1:] = 2
    run_tower = reference.model.visual.forward

    def pool_tokens(features):
        features = features.unflatten(0, (-1, GRID**2))
        return torch.cat([features[:pooled_count].mean(1), features[pooled_count:].flatten(0, 1)])

    def run_pooling_tower(pixels, grid_thw, **options):
        output = run_tower(pixels, images.image_grid_thw, **options)
        output.pooler_output = pool_tokens(output.pooler_output)
        if "deepstack_features" in output:
            output.deepstack_features = list(map(pool_tokens, output.deepstack_features))
        return output

    with mock.patch.object(
        reference.model.visual, "forward", run_pooling_tower if pooled_count else run_tower
    ):
        return reference(
            input_ids=input_ids.masked_fill(is_image, IMAGE_TOKEN_ID),
            pixel_values=images.pixel_values,
            image_grid_thw=grids,
            mm_token_type_ids=is_image.int(),
        ).logits[0]


def compute_reference_episode(reference, builder):
    """Return the logits that predict each of the expert's actions, from a plain sequence for each turn."""
    config = builder.config
    logits = []
    for turns in config.split_windows(TURN_COUNT):
        keyframes = config.select_keyframes(turns.start)
        pooled_count = len(keyframes) if config.keyframe_tokens == "one" else 0
        context = []
        for turn in turns:
            tree = builder.build_turn_input(INSTRUCTIONS[0], turn, len(context), EXECUTED[turn - 1])
            context += tree.tokens[: tree.tip + 1]
            tokens = context + [builder.actions[action] for action in EXPERT[turn][:-1]]
            frames = FRAMES[[*keyframes, *range(turns.start, turn + 1)]]
            logits.append(
                compute_reference_logits(reference, tokens, frames, pooled_count)[len(context) - 1 :]
            )
    return torch.cat(logits)


@each_family
@pytest.mark.parametrize(
    "fields",
    [
        {},
        pytest.param({"keyframe_tokens": "all"}, marks=pytest.mark.integration),
        pytest.param({"action_history": "masked"}, marks=pytest.mark.integration),
    ],
    ids=str,
)
@torch.no_grad()
def test_training_and_agent_logits_match_transformers_across_window_restart(
    checkpoints, family, fields, tmp_path
):
    directory, reference = checkpoints[family]
    model = TinyModel(resolve_config(directory, **fields))
    expected = compute_reference_episode(reference, model.prompt_builder)
    windows = model.build_windows(INSTRUCTIONS[0], FRAMES, EXECUTED, EXPERT)
    assert [window.keyframes for window in windows] == [0, 2]
    for rows in [windows], [windows[:1], windows[1:]]:
        assert_close(model.compute_losses(rows).logits, expected, atol=1e-4, rtol=0)

    model.save_checkpoint(tmp_path)
    decisions = run_episode(Agent.load(tmp_path), INSTRUCTIONS[0], FRAMES, EXECUTED)
    actual = [decision.get_step_logits(chunk) for decision, chunk in zip(decisions, EXPERT, strict=True)]
    np.testing.assert_allclose(np.concatenate(actual), expected[:, model.prompt_builder.actions], atol=1e-4)


@each_family
@torch.no_grad()
def test_vqa_logits_match_transformers(checkpoints, family):
    directory, reference = checkpoints[family]
    model = TinyModel(resolve_config(directory))
    exchanges = [
        {"frames": 2, "question": "Where?", "answer": "the hall"},
        {"frames": 1, "question": "And now?", "answer": "the sofa"},
    ]
    sample = model.prompt_builder.build_vqa_sample(exchanges)
    frames = torch.from_numpy(FRAMES[:3])
    ((_, spatial),) = model.teachers.encode_sequences([frames])
    example = Example.from_recording(model.config, sample, range(3), lambda _: frames, lambda *_: spatial)
    tokens = sample.tree.tokens[: sample.tree.tip + 1]
    text = model.prompt_builder.tokenizer.decode([token for token in tokens if token >= 0], False)
    assert text.replace(" ", "").count("<|vision_start|><|vision_end|>") == 3
    expected = compute_reference_logits(reference, tokens, FRAMES[:3])[sample.sources]
    assert_close(model.compute_losses([[example]]).logits, expected, atol=1e-4, rtol=0)


def test_semantic_teacher_is_pooled_output_of_backbone_tower(checkpoints):
    directory, reference = checkpoints["qwen3_vl"]
    teachers = initialization.init_teachers(resolve_config(directory))
    images = process_frames(FRAMES)
    patches = reference.model.visual(images.pixel_values, images.image_grid_thw).last_hidden_state
    ((semantic, _),) = teachers.encode_sequences([torch.from_numpy(FRAMES)])
    assert_close(semantic, patches.unflatten(0, (len(FRAMES), GRID**2, 4)).mean(2), atol=1e-4, rtol=0)


@each_family
def test_full_size_policy_has_released_keys_and_estimated_parameter_count(checkpoints, family):
    config, layout = build_full_size_config(family, fusion={"form": "none"}, prediction={"targets": "none"})
    with torch.device("meta"):
        reference = build_reference_model(FULL_SIZE_CONFIGS[family])
    expected_shapes = {
        stored_prefix + name.removeprefix(prefix): list(tensor.shape)
        for name, tensor in reference.state_dict().items()
        for prefix, stored_prefix in STORED_PREFIXES[family].items()
        if name.startswith(prefix)
    }
    assert len(expected_shapes) == len(reference.state_dict())
    shapes = get_parameter_shapes(Policy, config)
    assert {layout.get_stored_name(name): shape for name, shape in shapes.items()} == expected_shapes
    parameter_count = sum(np.prod(shape) for shape in shapes.values())
    assert CostModel(config, Camera()).total_parameters == pytest.approx(parameter_count, rel=0.002)
    assert config.backbone.vision.image_size == {"qwen2_5_vl": 392, "qwen3_vl": 448}[family]
    with safe_open(checkpoints[family][0] / "model.safetensors", "pt") as file:
        assert set(file.keys()) <= expected_shapes.keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_5"}, "'qwen3_5' model with linear attention"),
        ({"text_config": {"layer_types": ["linear_attention", "full_attention"]}}, "linear_attention"),
        ({"model_type": "qwen3_vl_moe"}, "'qwen3_vl_moe' model. The families are"),
        ({"vision_config": {"spatial_merge_size": 3}}, "spatial_merge_size = 3"),
        ({"vision_config": {"depth": 3}}, "deepstack_visual_indexes must be less than 3"),
        ({"text_config": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}, "rope_type = 'linear'"),
    ],
    ids=str,
)
def test_resolve_backbone_unsupported_architecture_raises(checkpoints, tmp_path, changes, message):
    for name in "model.safetensors", "tokenizer.json":
        (tmp_path / name).symlink_to(checkpoints["qwen3_vl"][0] / name)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3_vl"] | changes))
    with pytest.raises(InputError, match=message):
        resolve_config(tmp_path)


@each_family
def test_resolved_config_survives_json_and_identifies_normalization(checkpoints, family):
    config = resolve_config(checkpoints[family][0])
    stored = ModelConfig.model_validate_json(config.model_dump_json())
    assert initialization.resolve_backbone_config(stored) == stored == config
    changed = config.copy_with_overrides({"backbone": {"settings": {"image_mean": [0, 0, 0]}}})
    assert changed.hash_teacher_identity() != config.hash_teacher_identity()
    with pytest.raises(InputError, match=r"settings\.image_mean"):
        initialization.resolve_backbone_config(changed)


def test_random_backbone_with_inconsistent_grid_raises():
    with pytest.raises(ValidationError, match="image_size must be 32 for a grid of 4"):
        build_config(**QWEN_FIELDS["qwen3_vl"] | {"grid": 4})


@pytest.mark.integration
def test_config_validation_does_not_import_torch():
    text = build_config(**QWEN_FIELDS["qwen3_vl"]).model_dump_json()
    code = "import sys, model.config; model.config.ModelConfig.model_validate_json(input())\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], input=text, text=True) == "False\n"


@pytest.mark.integration
@each_family
def test_agent_with_graphs_matches_eager(family):
    tiny = TinyModel(window=2, **QWEN_FIELDS[family])
    actual, expected = (
        run_stream_batch(tiny.build_agent(executor), [1, 5, 150], 3)
        for executor in (CpuGraphExecutor(), None)
    )
    assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
@each_family
def test_agent_layers_compile_without_graph_breaks_or_recompilation(family):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    eager, compiled = (TinyModel(window=2, **QWEN_FIELDS[family]) for _ in range(2))
    agent = compiled.build_agent(CompilingExecutor(counter))
    agent.warm_up(Camera(width=40, height=30), streams=2)
    compilation_count = counter.frame_count
    actual, expected = (run_stream_batch(each, [1, 9, 70, 333], 3) for each in (agent, eager.build_agent()))
    assert_close(actual, expected, atol=1e-5, rtol=0)
    assert counter.frame_count == compilation_count


@pytest.mark.integration
@each_family
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.03), (4, 0.2)])
def test_quantised_logits_are_close_to_bfloat16(family, bits, tolerance):
    tiny = TinyModel(window=2, precision="bfloat16", **QWEN_FIELDS[family])
    expected = run_stream_batch(tiny.build_agent(), [1, 5, 9], 3)
    agent = build_quantised_agent(tiny.policy, tiny.spatial, tiny.prompt_builder, bits, "cpu")
    assert not any(type(layer) is torch.nn.Linear for layer in agent.policy.vision.modules())
    assert (
        0
        < np.linalg.norm(run_stream_batch(agent, [1, 5, 9], 3) - expected)
        < tolerance * np.linalg.norm(expected)
    )


@pytest.mark.integration
@each_family
def test_gradients_reach_every_parameter_and_are_equal_with_checkpointing(family):
    tiny = TinyModel(window=3, **QWEN_FIELDS[family])
    windows = tiny.build_windows(INSTRUCTIONS[0], FRAMES, EXECUTED, EXPERT)
    parameters = list(tiny.policy.parameters())
    expected = torch.autograd.grad(tiny.compute_losses([windows]).total, parameters)
    assert all(gradient.any() for gradient in expected)
    tiny.policy.enable_activation_checkpointing()
    assert_close(torch.autograd.grad(tiny.compute_losses([windows]).total, parameters), expected)
