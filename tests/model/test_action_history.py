"""`model.action_history=masked`. `test_agent.py` compares the agent with training."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from model.agent import Agent
from model.tokens.prompt_builder import PlaceholderToken
from model.tokens.tree_attention import TokenTree, build_attention_mask, pack_sequences
from prospect.actions import Action
from tests.model.test_agent import run_episode
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames

TURN_COUNT = 4
FRAMES = generate_frames(TURN_COUNT + 1)
EXPERT = generate_chunks(TURN_COUNT)
OTHER_CHUNKS = [(Action.LEFT,), *generate_chunks(TURN_COUNT - 1, seed=1)]
"""The first is shorter than the expert's, which must not shift later positions either."""


@pytest.fixture(scope="module")
def masked():
    return TinyModel(action_history="masked")


def build_dense_mask(tree):
    rows, _ = pack_sequences([[tree]])
    return build_attention_mask(rows.ends, flex=False)[0, 0]


@torch.no_grad()
def compute_losses(model, executed):
    return model.compute_losses([model.build_windows(INSTRUCTIONS[0], FRAMES, executed, EXPERT)])


def compute_agent_logits(agent, executed):
    return np.stack([decision.logits for decision in run_episode(agent, INSTRUCTIONS[0], FRAMES, executed)])


def test_token_tree_nested_branches_attend_only_to_ancestors():
    tree = TokenTree()
    tree.extend_trunk([0])
    with tree.open_branch():
        tree.extend_trunk([1])
        with tree.open_branch():
            tree.extend_trunk([2, 3])
        tree.extend_trunk([4])
    tree.extend_trunk([5])
    visible_keys = [row.nonzero()[:, 0].tolist() for row in build_dense_mask(tree)]
    assert visible_keys == [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 4], [0, 5]]
    assert tree.depths == [0, 1, 2, 3, 2, 1]


def test_training_logits_depend_on_executed_chunks_only_if_visible(tiny, masked):
    on_policy, relabelled = (compute_losses(masked, executed) for executed in (EXPERT, OTHER_CHUNKS))
    assert_close(relabelled.logits, on_policy.logits, atol=1e-5, rtol=0)
    assert relabelled.terms["spatial"] != on_policy.terms["spatial"]
    difference = compute_losses(tiny, EXPERT).logits - compute_losses(tiny, OTHER_CHUNKS).logits
    assert difference.abs().max() > 1e-2


def test_loaded_agent_logits_depend_on_executed_chunks_only_if_visible(tiny, masked, tmp_path):
    masked.save_checkpoint(tmp_path)
    agent = Agent.load(tmp_path)
    assert np.array_equal(compute_agent_logits(agent, EXPERT), compute_agent_logits(agent, OTHER_CHUNKS))
    agent = tiny.build_agent()
    difference = compute_agent_logits(agent, EXPERT) - compute_agent_logits(agent, OTHER_CHUNKS)
    assert np.abs(difference).max() > 1e-2


def test_masked_queries_attend_to_all_frames_and_only_their_executed_chunk(masked):
    builder = masked.prompt_builder
    tree = builder.build_window_sample(INSTRUCTIONS[0], range(TURN_COUNT), OTHER_CHUNKS, EXPERT).tree
    tokens = torch.tensor(tree.tokens)
    is_action = torch.isin(tokens, torch.tensor(builder.actions))
    is_action[: tree.tokens.index(PlaceholderToken.FRAME)] = False  # The opening names the actions.
    query_masks = build_dense_mask(tree)[tokens == PlaceholderToken.QUERY_3D]
    for turn, is_visible in enumerate(query_masks[:: masked.config.prediction.queries]):
        assert tokens[is_visible & is_action].tolist() == [
            builder.actions[code] for code in OTHER_CHUNKS[turn]
        ]
        assert (tokens[is_visible] == PlaceholderToken.FRAME).sum() == (turn + 1) * masked.config.grid**2
