"""Loss plugins with settings, heads and labels, in process."""

from dataclasses import replace

import pytest
import torch
from pydantic import TypeAdapter, ValidationError
from torch.testing import assert_close

from model.batch import LossNormalizer, collate_examples
from model.loading.checkpoint import Checkpoint
from model.loss_config import StageLosses, get_loss_fingerprint_fields, list_loss_modules
from model.loss_terms import load_loss_terms
from model.losses import semantic, spatial
from model.modules.training_model import TrainingModel
from model.trajectory import MissingFieldError, Trajectory
from prospect.errors import InputError
from tests.model.loss_plugins import configure_loss
from tests.model.modules.test_training_model import build_conversation
from tests.model.tiny import INSTRUCTIONS, TinyModel, build_config, generate_chunks, generate_frames

TURN_COUNT = 11
ROW = {"instruction": "Go.", "executed": [[1, 1], [2, 1, 0]], "expert": [[1, 1], [2, 1, 0]]}

parse_losses = TypeAdapter(StageLosses).validate_python


@pytest.fixture(scope="module")
def tiny():
    return TinyModel()


@pytest.fixture(scope="module")
def windows(tiny):
    chunks = generate_chunks(TURN_COUNT), generate_chunks(TURN_COUNT, 1)
    return tiny.build_windows(INSTRUCTIONS[0], generate_frames(TURN_COUNT + 1), *chunks, key="route")


def build_model(tiny, **losses):
    terms = load_loss_terms(tiny.config, parse_losses(losses))
    return TrainingModel(tiny.config, tiny.policy, tiny.training_model.predictors, terms)


def test_trajectory_arrays_have_one_row_per_frame():
    poses = [[index, 0, 0, 0] for index in range(6)]
    trajectory = Trajectory(ROW | {"poses": poses, "goal_distances": [4, 5, 1]})
    assert trajectory.poses[:, 0].tolist() == [0, 2, 5]
    assert trajectory.progress.tolist() == [0, -0.25, 0.75]
    for first_distance in 0, float("inf"):
        progress = Trajectory(ROW | {"goal_distances": [first_distance, 1, 0]}).progress
        assert not torch.from_numpy(progress).isfinite().any()
    with pytest.raises(MissingFieldError, match="poses"):
        _ = Trajectory(ROW | {"poses": None}).poses


def test_stage_losses_override_add_and_remove_terms():
    config = build_config(losses={"uninstalled": 1, "semantic": 3})
    losses = parse_losses({"uninstalled": 0, "spatial": 0, "norm": configure_loss("compute_logit_norm", 2)})
    weights = {name: term.weight for name, term in load_loss_terms(config, losses).items()}
    assert weights == {"navigation": 1, "semantic": 3, "spatial": 0, "norm": 2}
    assert list_loss_modules(config, losses)[-1] == "tests.model.loss_plugins"


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (0.1, "there is no 'mine'"),
        (True, "not a boolean|valid number"),
        (configure_loss("Absent"), "cannot be imported"),
        (configure_loss("ProgressLoss", hiden_size=2), "Did you mean 'hidden_size'"),
        (configure_loss("compute_logit_norm", scale=2), "has no settings"),
        (configure_loss("ProgressSettings"), "subclass of model.losses.Loss"),
        (configure_loss("BatchNormLoss"), "num_batches_tracked is a buffer"),
    ],
)
def test_invalid_loss_is_rejected(tiny, loss, message):
    with pytest.raises((InputError, ValidationError), match=message):
        build_model(tiny, mine=loss)


@pytest.mark.parametrize("name", ["nav", "a/../b"])
def test_stage_losses_reject_name_that_cannot_be_logged(name):
    with pytest.raises(ValidationError, match="cannot name a loss term"):
        parse_losses({name: configure_loss("ProgressLoss")})


def test_loss_fingerprint_fields_treat_explicit_default_as_omitted():
    omitted, explicit, changed = (
        get_loss_fingerprint_fields(parse_losses({"mine": configure_loss("ProgressLoss", **settings)}))
        for settings in ({}, {"hidden_size": 4}, {"hidden_size": 5})
    )
    assert omitted == explicit != changed


def test_prediction_loss_without_its_target_is_rejected():
    with pytest.raises(InputError, match="targets to include 3d"):
        load_loss_terms(build_config(prediction={"targets": "2d"}), parse_losses({"spatial": 1}))


def test_compute_labels_with_wrong_shape_names_both_shapes(tiny):
    term = build_model(tiny, mine=configure_loss("FrameLabelLoss")).terms["mine"]
    with pytest.raises(InputError, match=r"\[3\], but .* is \[2\]"):
        term.compute_labels(Trajectory(ROW | {"goal_distances": [2, 1, 0]}))


def test_head_initialization_ignores_and_preserves_global_rng(tiny):
    weights = []
    for seed in range(2):
        rng_state = torch.manual_seed(seed).get_state()
        weights.append(build_model(tiny, progress=configure_loss("ProgressLoss")).heads.state_dict())
        assert torch.equal(torch.get_rng_state(), rng_state)
    assert_close(*weights, rtol=0, atol=0)


def test_turn_states_predict_first_action_of_each_turn(tiny, windows):
    batch = collate_examples([[build_conversation(tiny, windows[0], 3)], windows], 1, 1)
    assert batch.turn_sources.tolist() == [batch.sources[0], *batch.sources[batch.is_action][::4]]


def test_labelled_term_masks_missing_labels_under_any_packing(tiny, windows):
    model = build_model(tiny, progress=configure_loss("ProgressLoss"))
    head_outputs = []
    model.heads.loss_progress.register_forward_hook(lambda *arguments: head_outputs.append(arguments[2]))
    labelled = replace(windows[1], labels={"progress": torch.tensor([0.5, torch.inf, 1.0])})
    examples = [build_conversation(tiny, windows[0], 3), labelled, windows[0]]
    normalizer = LossNormalizer([example.sample for example in examples])
    separate = [model(normalizer.collate_rows([[example]])).terms["progress"] for example in examples]
    first, _, last = head_outputs[1][:, 0]
    expected = ((first - 0.5) ** 2 + (last - 1) ** 2) / TURN_COUNT * 2 / 3
    assert_close(torch.stack(separate), expected * torch.tensor([0, 1, 0]))
    for rows in [examples], [examples[:2], examples[2:]]:
        assert_close(model(normalizer.collate_rows(rows)).terms["progress"], expected)


def test_head_has_zero_gradients_in_batch_without_labels(tiny, windows):
    model = build_model(tiny, progress=configure_loss("ProgressLoss"))
    total = model(collate_examples([windows[1:]], 0.0, 0.0)).total
    assert not any(gradient.any() for gradient in torch.autograd.grad(total, list(model.heads.parameters())))


def test_load_heads_continues_stored_head_and_keeps_new_one_fresh(tiny, tmp_path):
    loss = configure_loss("ProgressLoss")
    trained = build_model(tiny, progress=loss)
    torch.nn.init.constant_(trained.heads.loss_progress[0].weight, 7)
    tiny.save_checkpoint(tmp_path, lambda tensors: tensors | trained.state_dict())
    checkpoint = Checkpoint.open(tmp_path)
    assert_close(checkpoint.load_predictors().state_dict(), trained.predictors.state_dict())
    continued = build_model(tiny, progress=loss, progress2=loss)
    checkpoint.load_heads(continued.heads)
    fresh = build_model(tiny, progress2=loss)
    assert_close(continued.heads.state_dict(), trained.heads.state_dict() | fresh.heads.state_dict())
    with pytest.raises(InputError, match=r"(?s)is \[4, 32\], not \[5, 32\].*another name"):
        checkpoint.load_heads(build_model(tiny, progress=configure_loss("ProgressLoss", hidden_size=5)).heads)


def test_latent_errors_compare_predictor_and_copy_on_turns_after_first(tiny, windows):
    frames = torch.from_numpy(generate_frames(TURN_COUNT + 1))
    semantic_latents, spatial_latents = next(tiny.teachers.encode_sequences([frames]))
    batch = collate_examples([[windows[1], build_conversation(tiny, windows[0], 3)], windows[:1]], 1, 1.0)
    errors = tiny.training_model(batch).latent_errors
    later_turns = batch._replace(per_turn=batch.per_turn.index_fill(0, torch.tensor(4), 0))
    predictor_errors = tiny.training_model(later_turns).terms
    targets = batch._replace(next_semantic=semantic_latents[2:], next_spatial=spatial_latents[2:])
    for name, module, latents in (
        ("semantic", semantic, semantic_latents),
        ("spatial", spatial, spatial_latents),
    ):
        copy_error = module.compute_errors(latents[1:-1], targets).sum()
        assert_close(errors[name], torch.tensor([predictor_errors[name].item(), copy_error, TURN_COUNT - 1]))
        assert not errors[name].requires_grad
