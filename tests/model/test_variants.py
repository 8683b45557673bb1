"""Each row of the paper's Tables II, III and V differs from the default in just the intended way."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from model.agent import Agent
from model.batch import collate_examples
from model.loading.checkpoint import Checkpoint
from model.modules.training_model import TrainingModel
from model.tokens.prompt_builder import QUERIES, PlaceholderToken
from model.tokens.tree_attention import build_attention_mask, pack_sequences
from tests.model.tiny import INSTRUCTIONS, TinyModel, build_config, generate_chunks, generate_frames

SMALL_PREDICTOR = {"heads": 2, "head_size": 8}
NO_FUSION = {"fusion": {"form": "none"}}


def override_prediction(**settings):
    return {"prediction": SMALL_PREDICTOR | settings}


VARIANTS = {
    "SigLIP only": NO_FUSION | override_prediction(targets="none"),
    "with CUT3R": override_prediction(targets="none"),
    "2D only": override_prediction(targets="2d"),
    "3D only": override_prediction(targets="3d"),
    "StreamVLN": NO_FUSION | override_prediction(targets="none") | {"keyframe_tokens": "all"},
    "leaky": override_prediction(mask="leaky"),
    "unisolated": override_prediction(mask="unisolated"),
    "vggt": {"spatial": {"encoder": "vggt"}},
    "infinite_vggt": {"spatial": {"encoder": "infinite_vggt"}},
}


def build_windows(tiny):
    return tiny.build_windows(
        INSTRUCTIONS[0], generate_frames(12), generate_chunks(11, 1), generate_chunks(11, 2)
    )


def find_missing_modules(tiny, variant):
    """Return the modules that `variant` lacks, and assert that its other weights equal the default's."""
    default = tiny.training_model.state_dict()
    actual = variant.training_model.state_dict()
    assert_close(actual, {name: default[name] for name in actual}, atol=0, rtol=0)
    return {name.split(".")[1] for name in default.keys() - actual.keys()}


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.integration
def test_variant_trains_saves_and_loads(name, tmp_path):
    variant = TinyModel(**VARIANTS[name])
    batch = collate_examples([build_windows(variant)], 1 / 44, 1 / 11)
    before = variant.training_model(batch).total
    before.backward()
    assert all(weight.grad is not None for weight in variant.training_model.parameters())  # ZeRO needs that.
    torch.optim.SGD(variant.training_model.parameters(), 0.05).step()
    variant.save_checkpoint(tmp_path)
    saved = Checkpoint.open(tmp_path)
    assert TrainingModel(saved.card.model, saved.load_policy(), saved.load_predictors())(batch).total < before
    loaded, original = (
        agent.step([agent.start("go")], generate_frames(1))[0]
        for agent in (Agent.load(tmp_path), variant.build_agent())
    )
    np.testing.assert_allclose(loaded.logits, original.logits, atol=1e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_changes_fingerprint_and_shares_cache_unless_encoder_differs(name):
    default = build_config()
    variant = build_config(**VARIANTS[name])
    assert variant.get_fingerprint_fields() != default.get_fingerprint_fields()
    assert len(variant.find_conflicts(default)) == len(set(variant.find_conflicts(default))) > 0
    assert (variant.hash_teacher_identity() == default.hash_teacher_identity()) == ("vggt" not in name)


@pytest.mark.parametrize(
    ("targets", "missing_modules"),
    [("2d", {"spatial"}), ("3d", {"semantic"}), ("none", {"queries", "semantic", "spatial"})],
)
@pytest.mark.integration
def test_unpredicted_modality_has_no_queries_decoder_or_loss(tiny, targets, missing_modules):
    variant = TinyModel(**override_prediction(targets=targets))
    assert find_missing_modules(tiny, variant) == missing_modules
    absent = [placeholder for modality, placeholder in QUERIES.items() if modality != targets]
    for actual, full in zip(build_windows(variant), build_windows(tiny), strict=True):
        assert actual.sample.tree.tokens == [
            token for token in full.sample.tree.tokens if token not in absent
        ]
    actual = variant.compute_losses([build_windows(variant)])
    full = tiny.compute_losses([build_windows(tiny)])
    assert_close(
        actual.terms, {name: term for name, term in full.terms.items() if name not in missing_modules}
    )


def test_siglip_only_neither_has_nor_reads_a_spatial_encoder(tiny):
    variant = TinyModel(**NO_FUSION, **override_prediction())
    assert find_missing_modules(tiny, variant) == {"fusion"}
    assert not variant.spatial.state_dict()
    images = torch.from_numpy(generate_frames(3))
    assert_close(
        list(variant.teachers.encode_sequences([images])),
        list(tiny.teachers.encode_sequences([images])),
        atol=0,
        rtol=0,
    )
    for model, reads_spatial in (variant, False), (tiny, True):
        window = build_windows(model)[1]
        losses = [
            model.compute_losses([[example]]).total
            for example in (window, replace(window, spatial=-window.spatial))
        ]
        assert bool(losses[0] != losses[1]) == reads_spatial


def test_streamvln_keeps_all_keyframe_tokens():
    full, pooled = (
        build_windows(TinyModel(**VARIANTS[name]))[1].sample.tree.tokens
        for name in ("StreamVLN", "SigLIP only")
    )
    index = pooled.index(PlaceholderToken.MEMORY)
    assert full == [*pooled[:index], *[PlaceholderToken.MEMORY] * 8 * 4, *pooled[index + 8 :]]


def test_prompt_override_changes_only_its_tokens_and_is_saved(tiny, tmp_path):
    variant = TinyModel(prompt={"observation": "the hall " + tiny.config.prompt.observation})
    variant.save_checkpoint(tmp_path)

    def decode_tokens(prompt_builder):
        tokens = prompt_builder.build_turn_input(INSTRUCTIONS[0], 8, 0, ()).tokens
        return [prompt_builder.tokenizer.id_to_token(token) if token >= 0 else token for token in tokens]

    default = decode_tokens(tiny.prompt_builder)
    index = default.index(PlaceholderToken.FRAME)
    assert decode_tokens(Agent.load(tmp_path).prompt_builder) == [
        *default[:index],
        "the",
        "hall",
        *default[index:],
    ]


def build_mask_and_tokens(model):
    """Return the attention mask, tokens and depths of two windows packed in one row."""
    rows, _ = pack_sequences([[window.sample.tree for window in build_windows(model)]])
    mask = build_attention_mask(rows.ends, False, model.policy.find_query_peers(rows.tokens))
    return mask[0, 0], rows.tokens[0], rows.depths[0]


def test_unisolated_mask_only_adds_attention_between_query_modalities(tiny):
    variant = TinyModel(**VARIANTS["unisolated"])
    (actual, *layout) = build_mask_and_tokens(variant)
    (default, tokens, depths) = build_mask_and_tokens(tiny)
    assert_close(layout, [tokens, depths])
    for turn in zip(
        *((tokens == placeholder).nonzero().view(11, 9) for placeholder in QUERIES.values()), strict=True
    ):
        for query_indices, key_indices in turn, turn[::-1]:
            assert not default[query_indices[:, None], key_indices].any()
            default[query_indices[:, None], key_indices] = True
    assert torch.equal(actual, default)


def test_leaky_mask_puts_causal_queries_after_window(tiny):
    variant = TinyModel(**VARIANTS["leaky"])
    executed = generate_chunks(3)
    actual, default = (
        model.prompt_builder.build_window_sample("go", range(3), executed, executed).tree
        for model in (variant, tiny)
    )
    trunk = [token for token in default.tokens if token not in QUERIES.values()]
    assert actual.tokens == [*trunk, *[PlaceholderToken.QUERY_2D] * 27, *[PlaceholderToken.QUERY_3D] * 27]
    mask = build_attention_mask(pack_sequences([[actual]])[0].ends, False)[0, 0]
    assert torch.equal(mask, torch.ones_like(mask).tril())
    assert actual.depths == list(range(len(actual)))


@pytest.mark.parametrize("name", ["leaky", "unisolated"])
def test_mask_variant_changes_only_predictions(tiny, name):
    variant = TinyModel(**VARIANTS[name])
    assert not find_missing_modules(tiny, variant)
    actual = variant.compute_losses([build_windows(variant)])
    default = tiny.compute_losses([build_windows(tiny)])
    assert_close(actual.logits, default.logits)
    assert min(abs(actual.terms[term] - default.terms[term]) for term in ("semantic", "spatial")) > 1e-4


@pytest.mark.parametrize("name", ["vggt", "infinite_vggt"])
def test_vggt_changes_only_spatial_latents_and_is_causal(tiny, name):
    variant = TinyModel(**VARIANTS[name])
    images = torch.from_numpy(generate_frames(6))
    (semantic, spatial), (_, early), (_, late) = variant.teachers.encode_sequences(
        [images, images[:4], images[3:]]
    )
    assert_close(semantic, next(tiny.teachers.encode_sequences([images]))[0])
    assert_close(early, spatial[:4])
    assert not torch.allclose(late[1:], spatial[4:], atol=1e-3)
    default = tiny.training_model.state_dict()
    actual = variant.training_model.state_dict()
    resized = {name.rpartition(".")[0] for name in actual if actual[name].shape != default[name].shape}
    assert resized == {"policy.fusion.w_k", "policy.fusion.w_v", "predictors.spatial.head"}
