from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from torch.nn import functional
from torch.testing import assert_close

from model.batch import Example, LossNormalizer, collate_examples
from model.config import FusionConfig
from model.loading.initialization import init_policy
from model.modules.fusion import Fusion
from model.preprocess import IDENTITY_COLOUR, augment_colours
from model.tokens.prompt_builder import PlaceholderToken
from tests.model.tiny import INSTRUCTIONS, generate_chunks, generate_frames


def stack_losses(losses):
    return torch.stack([losses.total, *losses.terms.values()])


@pytest.fixture(scope="module")
def windows(tiny):
    return tiny.build_windows(
        INSTRUCTIONS[0], generate_frames(20), generate_chunks(19, 1), generate_chunks(19, 1)
    )


@torch.no_grad()
def test_navigation_logits_with_query_branches_match_causal_pass(tiny, windows):
    """The reference is transformers' own causal pass, over the window with its queries taken out."""
    window = windows[1]
    language = tiny.policy.language
    tokens = torch.tensor(window.sample.tree.tokens)
    trunk = (tokens != PlaceholderToken.QUERY_2D) & (tokens != PlaceholderToken.QUERY_3D)
    vision_tokens = tiny.policy.encode_frames(window.frames, window.spatial)
    ids = tokens[trunk]
    embeddings = language.get_input_embeddings()(ids.clamp(min=0))
    embeddings[ids == PlaceholderToken.MEMORY] = vision_tokens[:8].mean(1)
    embeddings[ids == PlaceholderToken.FRAME] = vision_tokens[8:].flatten(0, 1)
    expected = language(inputs_embeds=embeddings[None]).logits[0, trunk.cumsum(0)[window.sample.sources] - 1]
    assert_close(tiny.compute_losses([[window]]).logits, expected, atol=1e-5, rtol=0)


def test_loss_matches_equation_15(tiny, windows):
    predicted = []
    heads = tiny.training_model.predictors.semantic, tiny.training_model.predictors.spatial
    hooks = [head.register_forward_hook(lambda _, __, output: predicted.append(output)) for head in heads]
    batch = collate_examples([windows], 1 / (19 * 4), 1 / 19)
    losses = tiny.training_model(batch)
    for hook in hooks:
        hook.remove()
    ((semantic, spatial),) = tiny.teachers.encode_sequences([torch.from_numpy(generate_frames(20))])
    navigation = functional.cross_entropy(losses.logits, batch.targets)
    similarity = functional.normalize(predicted[0], dim=-1) * functional.normalize(semantic[1:], dim=-1)
    loss_2d = 1 - similarity.sum(-1).mean()
    loss_3d = functional.mse_loss(predicted[1], spatial[1:])
    total = navigation + 0.01 * (0.25 * loss_2d + 0.75 * loss_3d)
    assert_close(losses[:2], (total, {"navigation": navigation, "semantic": loss_2d, "spatial": loss_3d}))
    assert [len(head.layers) for head in heads] == [2, 2]


def test_navigation_gradient_equals_torch_cross_entropy(tiny, windows):
    batch = collate_examples([windows], 1, 1.0)._replace(label_weights=torch.linspace(0, 1, 19 * 4))
    losses = tiny.training_model(batch)
    expected = functional.cross_entropy(losses.logits, batch.targets, reduction="none") @ batch.label_weights
    assert_close(
        *(torch.autograd.grad(loss, losses.logits) for loss in (losses.terms["navigation"], expected))
    )


def test_losses_do_not_depend_on_packing(tiny, windows):
    unpacked_losses = sum(stack_losses(tiny.compute_losses([[window]])) for window in windows)
    for rows in [windows], [windows[2:], windows[:2]]:
        assert_close(stack_losses(tiny.compute_losses(rows)), unpacked_losses)


def build_conversation(tiny, window, word_count):
    """A question about the first two frames of `window`, whose answer has `word_count` words."""
    sample = tiny.prompt_builder.build_vqa_sample(
        [{"frames": 2, "question": "go", "answer": "hall " * word_count}]
    )
    return Example.from_recording(
        tiny.config,
        sample,
        range(2),
        lambda turns: window.frames[turns],
        lambda _, turns: window.spatial[turns],
    )


def compute_global_losses(tiny, micro_batches):
    samples = [example.sample for rows in micro_batches for row in rows for example in row]
    normalizer = LossNormalizer(samples)
    return sum(stack_losses(tiny.training_model(normalizer.collate_rows(rows))) for rows in micro_batches)


@pytest.mark.parametrize("word_counts", [(1, 1), (1, 300), (300, 200)])
def test_loss_weighs_each_task_by_its_sample_fraction(tiny, windows, word_counts):
    """The navigation reference is the batch that `test_loss_matches_equation_15` checks."""
    conversations = [build_conversation(tiny, windows[0], count) for count in word_counts]
    expected = 3 / 5 * stack_losses(tiny.training_model(collate_examples([windows], 1 / (19 * 4), 1 / 19)))
    for conversation in conversations:
        logits = tiny.compute_losses([[conversation]]).logits
        targets = torch.tensor(conversation.sample.targets)
        expected[:2] += functional.cross_entropy(logits, targets) / 5  # The total and the first term.
    assert_close(compute_global_losses(tiny, [[windows + conversations]]), expected)


def test_loss_of_one_task_is_its_plain_mean(tiny, windows):
    expected = stack_losses(tiny.training_model(collate_examples([windows], 1 / (19 * 4), 1 / 19)))
    assert_close(compute_global_losses(tiny, [[windows]]), expected)
    conversation = build_conversation(tiny, windows[0], 7)
    expected = stack_losses(
        tiny.training_model(collate_examples([[conversation]], 1 / len(conversation.sample.targets), 0))
    )
    assert_close(compute_global_losses(tiny, [[[conversation]]]), expected)


def test_mixed_task_gradients_do_not_depend_on_packing(tiny, windows):
    augmented = replace(windows[0], colour=(0.8, 1.1, 1.2, 1.0, 1.0, 1.0))
    examples = [augmented, *(build_conversation(tiny, windows[0], count) for count in (2, 90)), *windows[1:]]
    parameters = list(tiny.training_model.parameters())
    results = []
    for micro_batches in (
        [[examples]],
        [[[example]] for example in examples],
        [[examples[:2], examples[3:]], [examples[2:3]]],
    ):
        losses = compute_global_losses(tiny, micro_batches)
        results.append([losses, *torch.autograd.grad(losses[0], parameters)])
    assert_close(results[1], results[0])
    assert_close(results[2], results[0])


def test_collate_repeated_frame_with_same_colour_is_deduplicated(tiny, windows):
    keyed_windows = tiny.build_windows(
        INSTRUCTIONS[0], generate_frames(20), generate_chunks(19, 1), generate_chunks(19, 1), key="one"
    )
    other_windows = tiny.build_windows(
        INSTRUCTIONS[0], generate_frames(3, 1), generate_chunks(2), generate_chunks(2), key="another"
    )
    coloured = [replace(window, colour=(1.0, 1.0, index / 2)) for index, window in enumerate(keyed_windows)]
    counts = [
        len(collate_examples([row], 1, 1).frames)
        for row in (windows, keyed_windows, keyed_windows + other_windows, coloured)
    ]
    assert counts == [35, 19, 21, 35]
    weights = list(tiny.training_model.parameters())
    deduplicated, duplicated = (
        tiny.training_model(collate_examples([row], 1 / 76, 1 / 19)).total for row in (keyed_windows, windows)
    )
    assert_close(*([loss, *torch.autograd.grad(loss, weights)] for loss in (deduplicated, duplicated)))


def test_backward_single_turn_reaches_every_parameter(tiny):
    """ZeRO corrupts weights silently if ranks use different parameters."""
    losses = tiny.compute_losses(
        [tiny.build_windows("go", generate_frames(2), generate_chunks(1), generate_chunks(1))]
    )
    gradients = torch.autograd.grad(losses.total, list(tiny.training_model.parameters()), allow_unused=True)
    assert all(gradient is not None for gradient in gradients)


def test_prediction_loss_gradient_reaches_language_model(tiny, windows):
    losses = tiny.compute_losses([windows])
    weight = tiny.policy.language.base_model.layers[0].mlp.up_proj.weight
    for loss in losses.terms["semantic"], losses.terms["spatial"]:
        assert torch.autograd.grad(loss, weight, retain_graph=True)[0].abs().max() > 0


@torch.no_grad()
def test_policy_untrained_equals_backbone_and_teacher(tiny, windows):
    policy = init_policy(tiny.config)
    window = windows[0]
    semantic = tiny.teachers.vision(window.frames)
    assert torch.equal(policy.encode_frames(window.frames, window.spatial), policy.projector(semantic))


def test_fusion_literal_form_matches_equation_8():
    fusion = Fusion(FusionConfig(form="literal"), 12, 8)
    semantic = torch.randn(2, 9, 12)
    spatial = torch.randn(2, 4, 8)
    q = semantic @ fusion.w_q.weight.T
    k = spatial @ fusion.w_k.weight.T
    v = spatial @ fusion.w_v.weight.T
    assert_close(fusion(semantic, spatial), (q @ k.mT / 12**0.5).softmax(-1) @ v)


def test_augment_colours_factors_change_pixels_and_loss(tiny, windows):
    pixels = torch.rand(1, 3, 4, 4) * 2 - 1
    assert_close(augment_colours(pixels, torch.ones(1, 3)), pixels)
    assert_close(augment_colours(pixels, torch.tensor([[0.5, 1, 1]])), (pixels + 1) / 2 - 1)
    assert_close(
        augment_colours(pixels, torch.tensor([[1.0, 1, 0]])), pixels.mean(1, keepdim=True).expand_as(pixels)
    )
    dimmed = replace(windows[0], colour=(0.5, 1.0, 1.0))
    assert (
        tiny.compute_losses([[dimmed]]).terms["navigation"]
        != tiny.compute_losses([windows[:1]]).terms["navigation"]
    )


def test_collate_keeps_each_frames_colour(windows):
    colours = [(1.0, 1.0, index / 8, 0.0, 1.0, 0.0) for index in range(8)]
    batch = collate_examples([[replace(windows[0], colour=colours), windows[0]]], 1, 1)
    assert_close(batch.colour, torch.tensor(colours + [IDENTITY_COLOUR] * 8))


@pytest.mark.parametrize(
    ("flags", "apply_reference"),
    [
        ((0, 0, 0), lambda image: image),
        ((1, 0, 0), lambda image: ImageOps.posterize(image, 4)),
        ((0, 1, 0), lambda image: ImageEnhance.Sharpness(image).enhance(1.5)),
        ((0, 0, 1), ImageOps.autocontrast),
        ((1, 0, 1), lambda image: ImageOps.autocontrast(ImageOps.posterize(image, 4))),
    ],
)
def test_augment_colours_effects_match_pillow_on_flagged_images_only(flags, apply_reference):
    image = np.random.default_rng(0).integers(40, 200, size=(12, 16, 3), dtype=np.uint8)
    image[..., 2] = 77  # A constant channel, which autocontrast must not scale.
    pixels = torch.from_numpy(image).permute(2, 0, 1).expand(2, -1, -1, -1) / 127.5 - 1
    actual = (augment_colours(pixels, torch.tensor([(1, 1, 1, *flags), IDENTITY_COLOUR])) + 1) * 127.5
    expected = torch.from_numpy(np.stack([apply_reference(Image.fromarray(image)), image])).float()
    assert_close(actual.permute(0, 2, 3, 1), expected, atol=1.3, rtol=0)  # Pillow truncates to bytes.
