"""Sampled groups in a simulator, and the training samples that are built from them."""

import collections
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from model.chunk_distribution import CHUNKS
from navigation.simulators import Simulator
from pipelines.rl.caching_simulator import CachingSimulator
from pipelines.rl.controller import SamplingController
from pipelines.rl.episode_sampler import EpisodeSampler
from pipelines.rl.frozen_encoders import FrozenEncoders
from pipelines.rl.groups import roll_out_groups
from pipelines.rl.objective import compute_objective
from pipelines.rl.reward_terms import load_reward_terms
from pipelines.rl.samples import build_samples, collate_samples
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from tests.model.tiny import QWEN_FIELDS, TinyModel, generate_frames
from tests.pipelines.rl.tiny_rl import (
    EMBODIMENT,
    SIMULATOR,
    build_model,
    build_stage,
    compute_gradient,
    list_sampled_log_probabilities,
    load_tasks,
)

GROUP_SIZE = 6
CASES = {
    "visible": ({}, {}),
    "visible, all terms": ({}, {"entropy_weight": 0.1, "kl_weight": 0.1, "latent_loss": True}),
    "masked": ({"action_history": "masked"}, {"latent_loss": True}),
    "masked Qwen3-VL": (QWEN_FIELDS["qwen3_vl"] | {"action_history": "masked"}, {"entropy_weight": 0.1}),
    "no fusion": ({"fusion": {"form": "none"}, "keyframe_tokens": "all"}, {}),
}
"""The model's fields and the stage's settings."""


@pytest.fixture(scope="module")
def simulators():
    """The product's simulator, and one without a cache."""
    with (
        CachingSimulator.start(SIMULATOR, EMBODIMENT) as caching,
        Simulator.start(SIMULATOR, EMBODIMENT) as plain,
    ):
        yield caching, plain


def roll_out_diverging_group(tiny, stage, simulator):
    """Return the tasks and the group of the first episode whose rollouts share some turns, but not all."""
    sampler = EpisodeSampler(load_tasks(), 0, 1, GROUP_SIZE)
    for index in range(20):
        tasks = sampler.build_group(0, index)
        (group,) = roll_out_groups(
            [tasks], tiny.build_agent(), [simulator], stage, load_reward_terms(stage.rewards)
        )
        second_states = [trace.states[1] for trace in group.traces if len(trace.states) > tiny.config.window]
        if group.advantages and 1 < len(set(second_states)) < len(second_states):
            return tasks, group
    raise AssertionError("No group shares a second turn and then restarts its window.")


def build_moving_model(**fields):
    """Return a model with a short window, whose rollouts seldom stop and often agree."""
    tiny = TinyModel(window=2, keyframes=2, **fields)

    # The last hidden states get a constant first feature, which acts as the head's bias.
    def set_first_feature(_module, _inputs, hidden):
        return torch.cat([torch.ones_like(hidden[..., :1]), 0.3 * hidden[..., 1:]], -1)

    tiny.policy.decoder.norm.register_forward_hook(set_first_feature)
    with torch.no_grad():
        head = tiny.policy.language.get_output_embeddings().weight
        head[tiny.prompt_builder.actions, 0] = torch.tensor([-2.0, 2.0, 0.0, 0.0])
    return tiny


def compute_metrics(model, stage, rows):
    batch = collate_samples(rows, 0.1)
    outputs = model(batch.inputs)
    reference = torch.full_like(outputs.log_probabilities, -np.log(len(CHUNKS))) if stage.kl_weight else None
    log_ratios = outputs.log_probabilities[batch.states, batch.chunks] - batch.old_log_probabilities
    return compute_objective(stage, batch, outputs, reference), log_ratios, batch.inputs


@pytest.mark.parametrize("case", CASES)
def test_shared_rollouts_match_unshared_in_actions_loss_and_gradient_at_ratio_1(case, simulators):
    fields, settings = CASES[case]
    tiny = build_moving_model(**fields)
    stage = build_stage(group_size=GROUP_SIZE, temperature=0.8, **settings)
    tasks, group = roll_out_diverging_group(tiny, stage, simulators[0])
    single_groups = [[replace(task, group_index=index)] for index, task in enumerate(tasks)]
    terms = load_reward_terms(stage.rewards)
    singles = roll_out_groups(single_groups, tiny.build_agent(), simulators[1:], stage, terms)
    singles = sorted(singles, key=lambda single: single.index)
    unshared_traces = [single.traces[0] for single in singles]
    assert [single.results[0] for single in singles] == group.results
    for shared, unshared in zip(group.traces, unshared_traces, strict=True):
        assert shared.chunks == unshared.chunks
        assert list_sampled_log_probabilities(shared) == pytest.approx(
            list_sampled_log_probabilities(unshared), abs=1e-4
        )

    if stage.latent_loss:
        encoders = FrozenEncoders(tiny.spatial, tiny.teachers, torch.device("cpu"))
        encoders.add_semantic_latents([*group.traces, *unshared_traces])
    model, builder = build_model(tiny, stage)
    instruction = group.instruction
    unshared_samples = build_samples(builder, instruction, unshared_traces, group.advantages, 4096)
    expected, _, unshared_inputs = compute_metrics(model, stage, [[sample] for sample in unshared_samples])
    expected_gradient = compute_gradient(expected["loss"], model)
    assert ("loss_3d" in expected) == stage.latent_loss
    for max_tokens in 1, 4096:
        samples = list(build_samples(builder, instruction, group.traces, group.advantages, max_tokens))
        actual, log_ratios, inputs = compute_metrics(model, stage, [samples])
        assert len(log_ratios) == group.turn_count
        assert log_ratios.abs().max() < 1e-4
        assert actual["clip_fraction"] == 0
        assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert_close(compute_gradient(actual["loss"], model), expected_gradient, atol=1e-4, rtol=1e-3)
        assert len(inputs.frames) < len(unshared_inputs.frames)
    states = [state for sample in samples for state in sample.layout.states]
    assert len(states) == len({state for trace in group.traces for state in trace.states})


def test_sampled_chunk_frequencies_match_exact_probabilities():
    sample_count = 20_000
    agent = TinyModel().build_agent()
    (task,) = EpisodeSampler(load_tasks(), 0, 1, 1).build_group(0, 0)
    rollouts = [
        EpisodeRollout(replace(task, seed=seed), None, RolloutConfig(8)) for seed in range(sample_count)
    ]
    frame = generate_frames(1)
    frames = np.broadcast_to(frame, (sample_count, *frame.shape[1:]))
    counts = collections.Counter(
        proposal.chunk for proposal in SamplingController(agent, 1).propose_chunks(rollouts, frames)
    )
    (decision,) = agent.step([agent.start(task.episode.instruction)], frame)
    expected_counts = sample_count * np.array([decision.probability(chunk) for chunk in CHUNKS])
    actual_counts = np.array([counts[chunk] for chunk in CHUNKS])
    chi_square = ((actual_counts - expected_counts) ** 2 / expected_counts).sum()
    assert 77 < chi_square < 174  # The 0.1% and 99.9% quantiles, at 120 degrees of freedom.


def test_episode_sampler_is_uniform_and_keeps_each_block_in_one_scene(tmp_path):
    tasks = [replace(task, scene=tmp_path / str(index < 2)) for index, task in enumerate(load_tasks())]
    sampler = EpisodeSampler(tasks, 0, 2, 2)
    groups = [sampler.build_group(step, index) for step in range(100) for index in range(12)]
    for first, second in zip(groups[::2], groups[1::2], strict=True):
        assert first[0].scene == second[0].scene
        assert first[0].episode != second[0].episode
    assert len({task.seed for group in groups for task in group}) == 2 * len(groups)
    assert groups[17] == EpisodeSampler(tasks, 0, 2, 2).build_group(1, 5)
    counts = collections.Counter(group[0].episode.id for group in groups)
    assert list(counts.values()) == pytest.approx([200] * 6, rel=0.2)


def test_group_whose_scene_does_not_load_is_omitted_and_others_finish(simulators, tmp_path, caplog):
    stage = build_stage(batch=1)
    sampler = EpisodeSampler(load_tasks(), 0, 1, stage.group_size)
    broken_scene = tmp_path / "broken.glb"
    broken_scene.write_text("not a mesh")
    broken_tasks = [replace(task, scene=broken_scene) for task in sampler.build_group(0, 0)]
    tasks = [broken_tasks, sampler.build_group(0, 1)]
    terms = load_reward_terms(stage.rewards)
    (group,) = roll_out_groups(tasks, TinyModel().build_agent(), simulators[1:], stage, terms)
    assert (group.index, len(group.traces)) == (1, stage.group_size)
    assert "broken.glb" in caplog.text
