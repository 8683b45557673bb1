"""The loss, against policy gradients that enumerate every trajectory."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from model.batch import Example, collate_examples
from model.chunk_distribution import (
    CHUNKS,
    compute_chunk_log_probabilities,
    compute_entropy,
    compute_kl_divergence,
)
from model.tokens.chunks import PREFIXES, Decision
from pipelines.rl.controller import Trace, TurnState
from pipelines.rl.objective import PolicyOutputs, compute_objective
from pipelines.rl.samples import RolloutBatch, build_samples, collate_samples
from prospect.actions import Action
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_frames
from tests.pipelines.rl.tiny_rl import build_model, build_stage, compute_gradient


def generate_logits(state_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(state_count, len(PREFIXES), len(Action), generator=generator, dtype=torch.float32)


def multiply_step_probabilities(logits):
    """Return the probability of each chunk, [states, chunks], as the product over its actions."""
    probabilities = logits.softmax(2)
    return torch.stack(
        [
            math.prod(
                probabilities[:, PREFIXES.index(chunk[:step]), chunk[step]] for step in range(len(chunk))
            )
            for chunk in CHUNKS
        ],
        1,
    )


def test_chunk_distribution_matches_the_agents_and_torchs():
    logits = generate_logits(2)
    log_probabilities = compute_chunk_log_probabilities(logits, temperature=2)
    expected = [Decision(logits[0].numpy() / 2).probability(chunk) for chunk in CHUNKS]
    assert len(CHUNKS) == 121
    assert sum(expected) == pytest.approx(1)
    assert log_probabilities[0].exp().tolist() == pytest.approx(expected, rel=1e-4)
    first, second = (torch.distributions.Categorical(logits=row) for row in log_probabilities)
    assert_close(compute_entropy(log_probabilities)[0], first.entropy())
    divergences = compute_kl_divergence(log_probabilities[:1], log_probabilities[1:])
    assert_close(divergences[0], torch.distributions.kl_divergence(first, second))


def test_expected_gradient_on_two_turn_toy_problem_equals_brute_force_policy_gradient():
    """State 0 is the start. A first chunk without STOP leads to its own state, where the episode ends."""
    logits = generate_logits(1 + len(CHUNKS)).requires_grad_()
    rewards = torch.rand(len(CHUNKS), len(CHUNKS), generator=torch.Generator().manual_seed(1))
    is_terminal = torch.tensor([Action.STOP in chunk for chunk in CHUNKS])
    rewards[is_terminal] = rewards[is_terminal, :1]
    probabilities = multiply_step_probabilities(logits)
    joint_probabilities = probabilities[0, :, None] * probabilities[1:]
    expected_reward = (joint_probabilities * rewards).sum()
    (expected,) = torch.autograd.grad(expected_reward, logits)

    first_chunks, second_chunks = torch.cartesian_prod(*[torch.arange(len(CHUNKS))] * 2).T
    states = torch.cat([torch.zeros_like(first_chunks), 1 + first_chunks])
    chunks = torch.cat([first_chunks, second_chunks])
    weights = joint_probabilities.detach().flatten()
    batch = RolloutBatch(
        inputs=None,
        states=states,
        chunks=chunks,
        old_log_probabilities=probabilities.detach().log()[states, chunks],
        advantages=(rewards - expected_reward.detach()).flatten().repeat(2),
        weights=torch.cat([weights, weights * ~is_terminal[first_chunks]]),
    )
    outputs = PolicyOutputs(compute_chunk_log_probabilities(logits), {})
    (actual,) = torch.autograd.grad(compute_objective(build_stage(), batch, outputs, None)["loss"], logits)
    assert expected.abs().max() > 1e-2
    assert_close(-actual, expected, atol=1e-6, rtol=1e-3)


def test_network_gradient_over_all_chunks_equals_brute_force_policy_gradient():
    """The reference scores each chunk as a supervised sample of its own, through the vocabulary's logits."""
    tiny = TinyModel()
    stage = build_stage()
    model, builder = build_model(tiny, stage)
    frames = torch.from_numpy(generate_frames(1))
    spatial, _ = tiny.spatial(frames, [None])
    spatial = spatial.detach()
    rewards = torch.rand(len(CHUNKS), generator=torch.Generator().manual_seed(0))
    semantic = torch.zeros(1, tiny.config.grid**2, tiny.config.backbone.vision.hidden_size)
    samples = [builder.build_window_sample(INSTRUCTIONS[0], range(1), [chunk], [chunk]) for chunk in CHUNKS]
    rows = [
        [Example(sample, 0, frames, spatial, semantic, spatial, 0, semantic[0], names=[0])]
        for sample in samples
    ]
    inputs = collate_examples(rows, 1.0, 1.0)
    hidden = tiny.training_model.decode_batch(inputs)[inputs.sources]
    step_probabilities = tiny.policy.language.get_output_embeddings()(hidden)[:, builder.actions].softmax(1)
    actions = [action for chunk in CHUNKS for action in chunk]
    steps = step_probabilities[range(len(actions)), actions].split(list(map(len, CHUNKS)))
    probabilities = torch.stack([chunk_steps.prod() for chunk_steps in steps])
    expected = compute_gradient(probabilities @ rewards, model)

    state = TurnState(frames[0], spatial[0], probabilities.detach().log().numpy(), 0.0)
    traces = [Trace([state], [chunk]) for chunk in CHUNKS]
    advantages = (probabilities * (rewards - probabilities @ rewards)).tolist()
    batch = collate_samples([list(build_samples(builder, INSTRUCTIONS[0], traces, advantages, 4096))], 1.0)
    actual = compute_gradient(compute_objective(stage, batch, model(batch.inputs), None)["loss"], model)
    assert expected.abs().max() > 1e-3
    assert_close(-actual, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_ratio"),
    [(1.2, 1, 1.2), (1.3, 1, 1.28), (0.5, 1, 0.5), (0.9, -1, 0.9), (0.7, -1, 0.8), (5, -1, 5), (20, -1, 10)],
)
def test_objective_with_clipped_ratio_has_no_gradient(ratio, advantage, expected_ratio):
    log_probabilities = torch.full((1, len(CHUNKS)), -5.0, requires_grad=True)
    index = torch.tensor([0])
    old_log_probabilities = torch.tensor([-5 - math.log(ratio)])
    batch = RolloutBatch(
        None, index, index, old_log_probabilities, torch.tensor([advantage * 1.0]), torch.ones(1)
    )
    metrics = compute_objective(build_stage(), batch, PolicyOutputs(log_probabilities, {}), None)
    metrics["loss"].backward()
    is_clipped = ratio != expected_ratio
    assert metrics["loss"].item() == pytest.approx(-advantage * expected_ratio)
    assert metrics["clip_fraction"] == is_clipped
    assert log_probabilities.grad[0, 0].item() == pytest.approx(0 if is_clipped else -advantage * ratio)


def test_objective_subtracts_entropy_and_adds_kl_and_latent_losses():
    log_probabilities, reference = compute_chunk_log_probabilities(generate_logits(2)).split(1)
    index = torch.tensor([0])
    batch = RolloutBatch(None, index, index, log_probabilities[:, 0], torch.zeros(1), torch.ones(1))
    outputs = PolicyOutputs(log_probabilities, {"loss_2d": (0.25, torch.tensor(2.0))})
    metrics = compute_objective(build_stage(entropy_weight=0.1, kl_weight=3), batch, outputs, reference)
    probabilities = np.exp(log_probabilities[0].numpy())
    entropy = -probabilities @ np.log(probabilities)
    divergence = -entropy - probabilities @ reference[0].numpy()
    assert metrics["kl"].item() == pytest.approx(divergence, rel=1e-4)
    assert metrics["loss"].item() == pytest.approx(3 * divergence - 0.1 * entropy + 0.5, rel=1e-4)
