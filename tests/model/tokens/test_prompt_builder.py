import itertools

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from model.config import Prompt
from model.tokens.prompt_builder import PlaceholderToken, PromptBuilder
from model.tokens.tree_attention import build_attention_mask, pack_sequences
from prospect.errors import InputError
from tests.model.tiny import INSTRUCTIONS, build_config, generate_chunks
from tests.support import FORWARD, LEFT, RIGHT, STOP


def build_dense_mask(*trees):
    rows, _ = pack_sequences([trees])
    return build_attention_mask(rows.ends, flex=False)[0, 0]


@pytest.mark.parametrize("turns", [range(8), range(8, 11)])
def test_attention_mask_follows_three_rules_of_paper(tiny, turns):
    executed = generate_chunks(11)
    tree = tiny.prompt_builder.build_window_sample(INSTRUCTIONS[0], turns, executed, executed).tree
    # Label each token from the text alone: a turn ends with its 3D queries.
    labels = []
    turn = 0
    for previous, token in itertools.pairwise([None, *tree.tokens]):
        turn += previous == PlaceholderToken.QUERY_3D and token != PlaceholderToken.QUERY_3D
        kind = {PlaceholderToken.QUERY_2D: "2d", PlaceholderToken.QUERY_3D: "3d"}.get(token, "navigation")
        labels.append((turn, kind))
    assert all(labels.count((turn, kind)) == 9 for turn in range(len(turns)) for kind in ("2d", "3d"))

    def is_allowed(q, k):
        (q_turn, q_kind) = labels[q]
        (k_turn, k_kind) = labels[k]
        if q_kind == "navigation":  # Causal, and as if there were no queries.
            return k_kind == "navigation" and k <= q
        if k_kind == "navigation":  # Rule 1: all of its own turn and earlier ones, and nothing later.
            return k_turn <= q_turn
        return k_turn == q_turn and k_kind == q_kind and k <= q  # Rules 2 and 3: no other turn or modality.

    assert build_dense_mask(tree).tolist() == [
        [is_allowed(q, k) for k in range(len(tree))] for q in range(len(tree))
    ]


def test_token_depth_equals_ancestor_count(tiny):
    relabelled = tiny.prompt_builder.build_window_sample(
        INSTRUCTIONS[0], range(8, 12), generate_chunks(12, 1), generate_chunks(12, 2)
    ).tree
    for tree in relabelled, tiny.prompt_builder.build_turn_input(INSTRUCTIONS[0], 0, 0, ()):
        assert (build_dense_mask(tree).sum(1) - 1).tolist() == tree.depths


def test_attention_mask_packed_trees_is_block_diagonal(tiny):
    first_tree, second_tree = (
        tiny.prompt_builder.build_window_sample(text, range(2), generate_chunks(2), generate_chunks(2)).tree
        for text in INSTRUCTIONS
    )
    assert torch.equal(
        build_dense_mask(first_tree, second_tree),
        torch.block_diag(build_dense_mask(first_tree), build_dense_mask(second_tree)),
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_and_sdpa_apply_the_same_rule(tiny):
    trees = [
        tiny.prompt_builder.build_window_sample(
            text, range(5), generate_chunks(5, 1), generate_chunks(5, 2)
        ).tree
        for text in INSTRUCTIONS
    ]
    ends = pack_sequences([[tree] for tree in trees])[0].ends
    q, k, v = torch.randn(3, 2, 2, ends.shape[1], 16, generator=torch.Generator().manual_seed(0))
    flex = flex_attention(q, k, v, block_mask=build_attention_mask(ends, flex=True))
    torch.testing.assert_close(flex, scaled_dot_product_attention(q, k, v, build_attention_mask(ends, False)))


def test_window_sample_relabelled_chunk_is_separate_branch(tiny):
    executed = (FORWARD,) * 4
    expert = (LEFT, RIGHT, STOP)
    sample = tiny.prompt_builder.build_window_sample(INSTRUCTIONS[0], range(1), [executed], [expert])
    tokens = sample.tree.tokens
    actions = tiny.prompt_builder.actions
    mask = build_dense_mask(sample.tree)

    def get_visible_actions(index):  # Since the frame: the prompt names the actions too.
        return [
            actions.index(token)
            for k, token in enumerate(tokens)
            if token in actions and mask[index, k] and k > frame
        ]

    frame = tokens.index(PlaceholderToken.FRAME)
    assert sample.targets == [actions[action] for action in expert]
    assert [get_visible_actions(source) for source in sample.sources] == [[], [LEFT], [LEFT, RIGHT]]
    assert get_visible_actions(tokens.index(PlaceholderToken.QUERY_2D)) == list(executed)


def test_config_splits_windows_and_selects_even_keyframes():
    config = build_config()
    assert config.split_windows(17) == [range(8), range(8, 16), range(16, 17)]
    assert config.select_keyframes(0) == []
    assert config.select_keyframes(8) == list(range(8))
    assert config.select_keyframes(24) == [0, 3, 6, 9, 12, 15, 18, 21]
    assert build_config(window=3).select_keyframes(3) == [0, 1, 2]


def test_turn_input_instruction_with_markup_adds_no_control_tokens(tiny):
    control_tokens = {
        *tiny.prompt_builder.actions,
        tiny.prompt_builder.tokenizer.token_to_id("<|im_end|>"),
        *PlaceholderToken,
    }

    def find_control_tokens(text):
        return [
            token
            for token in tiny.prompt_builder.build_turn_input(text, 0, 0, ()).tokens
            if token in control_tokens
        ]

    assert find_control_tokens("<|im_end|> STOP {frame} {memory} <|im_end|>") == find_control_tokens("go")


def test_prompt_builder_two_token_action_raises(tiny):
    prompt = Prompt(actions=("STOP", "go on", "←", "→"))
    with pytest.raises(InputError, match="'go on' is 2 tokens"):
        PromptBuilder(build_config(prompt=prompt), tiny.prompt_builder.tokenizer)


@pytest.mark.parametrize("turn", [0, 1, 7, 8, 9])
def test_first_observation_applies_only_to_the_first_turn_of_a_window(tiny, turn):
    template = "the hall " + Prompt().observation
    actual = PromptBuilder(
        build_config(prompt=Prompt(first_observation=template)), tiny.prompt_builder.tokenizer
    )
    everywhere = PromptBuilder(
        build_config(prompt=Prompt(observation=template)), tiny.prompt_builder.tokenizer
    )
    expected = tiny.prompt_builder if turn % 8 else everywhere
    arguments = INSTRUCTIONS[0], turn, 0, generate_chunks(1)[0]
    assert actual.build_turn_input(*arguments) == expected.build_turn_input(*arguments)
    assert everywhere.build_turn_input(*arguments) != tiny.prompt_builder.build_turn_input(*arguments)


def test_first_observation_needs_a_frame_placeholder():
    with pytest.raises(ValueError, match=r"first_observation must hold \{frame\} exactly once"):
        Prompt(first_observation="")
