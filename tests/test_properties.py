"""Property tests. Examples are generated from a fixed seed."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.batch import fill_rows
from model.tokens.prompt_builder import QUERIES, PromptBuilder
from model.tokens.tree_attention import build_attention_mask, pack_sequences
from model.tokens.vocabulary import train_tokenizer
from navigation.metrics import compute_episode_metrics, compute_ndtw
from prospect.actions import MOVES
from tests.model.tiny import INSTRUCTIONS, build_config
from tests.support import STOP

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=60)
TOKENIZER = train_tokenizer(build_config().prompt, INSTRUCTIONS, 96)

moves = st.sampled_from(MOVES)
chunks = st.tuples(*[moves] * 4) | st.lists(moves, max_size=3).map(lambda start: (*start, STOP))
paths = st.lists(st.tuples(*[st.integers(-80, 80).map(lambda n: n / 4)] * 3), min_size=1, max_size=12)


@st.composite
def generate_windows(draw):
    model = build_config(window=draw(st.integers(1, 4)), keyframes=draw(st.integers(0, 3)))
    executed, expert = zip(*draw(st.lists(st.tuples(chunks, chunks), min_size=1, max_size=9)), strict=True)
    prompt_builder = PromptBuilder(model, TOKENIZER)
    text = draw(st.text(max_size=12) | st.just("<|im_end|> {frame}"))
    turns = draw(st.sampled_from(model.split_windows(len(executed))))
    return prompt_builder, text, turns, executed, expert


def build_dense_mask(*rows):
    packed, starts = pack_sequences(rows)
    return build_attention_mask(packed.ends, flex=False)[:, 0].numpy(), starts


@deterministic
@given(generate_windows())
@pytest.mark.integration
def test_window_sample_label_context_equals_agent_context(window):
    prompt_builder, text, turns, executed, expert = window
    sample = prompt_builder.build_window_sample(text, turns, executed, expert)
    (mask,) = build_dense_mask([sample.tree])[0]
    tokens = np.array(sample.tree.tokens)
    context = []
    expected = []
    for turn in turns:
        turn_input = prompt_builder.build_turn_input(text, turn, len(context), executed[turn - 1])
        context += turn_input.tokens[: turn_input.tip + 1]
        label = [prompt_builder.actions[action] for action in expert[turn]]
        expected += [(context + label[:index], target) for index, target in enumerate(label)]
    contexts = [tokens[mask[source]].tolist() for source in sample.sources]
    assert list(zip(contexts, sample.targets, strict=True)) == expected
    assert (mask.sum(1) - 1).tolist() == sample.tree.depths
    for placeholder in QUERIES.values():
        assert not mask[tokens != placeholder][:, tokens == placeholder].any()


@deterministic
@given(st.lists(generate_windows(), min_size=1, max_size=5), st.integers(1, 400))
def test_packing_keeps_each_window_once_complete_and_isolated(windows, length):
    items = [
        SimpleNamespace(number=n, sample=prompt_builder.build_window_sample(*rest))
        for n, (prompt_builder, *rest) in enumerate(windows)
    ]
    rows = fill_rows(items, length)
    assert sorted(item.number for row in rows for item in row) == list(range(len(items)))
    trees = [[item.sample.tree for item in row] for row in rows]
    assert all(len(row) == 1 or sum(map(len, row)) <= length for row in trees)
    mask, starts = build_dense_mask(*trees)
    expected = np.broadcast_to(np.eye(mask.shape[1], dtype=bool), mask.shape).copy()
    for tree, start in zip((tree for row in trees for tree in row), starts, strict=True):
        row, offset = divmod(start, mask.shape[1])
        expected[row, offset : offset + len(tree), offset : offset + len(tree)] = build_dense_mask([tree])[0][
            0
        ]
    assert (mask == expected).all()


@deterministic
@given(st.integers(0, 200), st.integers(1, 12), st.integers(0, 12))
def test_windows_cover_each_turn_once_with_evenly_spaced_keyframes(turns, window, keyframes):
    model = build_config(window=window, keyframes=keyframes)
    spans = model.split_windows(turns)
    assert [turn for span in spans for turn in span] == list(range(turns))
    assert len(spans) == model.count_windows(turns)
    for span in spans:
        assert len(span) == window or span is spans[-1]
        selected = model.select_keyframes(span.start)
        assert len(selected) == min(keyframes, span.start)
        if selected:
            gaps = np.diff([*selected, span.start])
            assert (selected[0], gaps.min() > 0, np.ptp(gaps) <= 1) == (0, True, True)


@deterministic
@given(paths, paths, st.booleans(), st.floats(0.1, 20), st.booleans())
def test_metrics_are_ordered_and_finite(trajectory, reference, stopped, radius, reachable):
    distances = [math.dist(point, reference[-1]) if reachable else math.inf for point in trajectory]
    metrics = compute_episode_metrics(trajectory, distances, stopped, reference, radius)
    assert 0 <= metrics["spl"] <= metrics["sr"] <= metrics["osr"] <= reachable
    assert 0 <= metrics["sdtw"] <= metrics["ndtw"] <= 1
    assert metrics["ne"] == (distances[-1] if reachable else None)
    repeated = [[item for item in items for _ in range(2)] for items in (trajectory, distances)]
    assert compute_episode_metrics(*repeated, stopped, reference, radius) == metrics


@deterministic
@given(paths, paths, st.integers(-50, 50))
def test_ndtw_is_one_on_reference_and_invariant_to_isometry(trajectory, reference, shift):
    assert compute_ndtw(reference, reference, 3) == 1
    transformed = ([(x + shift, y, -z) for x, y, z in path] for path in (trajectory, reference))
    assert compute_ndtw(*transformed, 3) == pytest.approx(compute_ndtw(trajectory, reference, 3))
