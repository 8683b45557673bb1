"""Packing at the paper's size. test_training_memory.py checks the memory budget on fake tensors."""

import pytest

from model.activations import ActivationEstimator
from model.batch import fill_rows
from model.cost import CostModel
from model.loading.initialization import init_prompt_builder
from model.packing import Packer
from pipelines.config.loader import load_recipe
from prospect.embodiment import Camera
from tests.model.paper_size import (
    CONFIG,
    build_conversation,
    build_window,
    compute_shape,
    sample_global_batch,
)


def build_packer(row_tokens, max_rows=1, checkpointing=False):
    return Packer(
        ActivationEstimator(CostModel(CONFIG, Camera()), checkpointing, False), row_tokens, max_rows
    )


def flatten_rows(rows):
    return [item for row in rows for item in row]


def count_tokens(items):
    return sum(len(item.sample.tree) for item in items)


def test_packer_separates_short_windows_whose_keyframes_exceed_the_budget():
    windows = [build_window(8, 2) for _ in range(4)]
    assert len(fill_rows(windows, 2200)) == 1
    (batches,) = build_packer(2200).pack_items(windows)
    assert [sum(item.frame_count for item in flatten_rows(rows)) for rows in batches] == [20, 20]


def test_packer_counts_logits_and_padding():
    documents = [build_conversation(1, 1700) for _ in range(2)]
    assert len(fill_rows(documents, 4096)) == 1
    assert len(build_packer(4096, checkpointing=True).pack_items(documents)[0]) == 2
    clip = build_conversation(32, 10)
    short = build_conversation(1, 10)
    assert build_packer(4096, max_rows=2).pack_items([clip, short]) == [[[[clip]], [[short]]]]


@pytest.mark.parametrize("world_size", [1, 3, 8, 200])
@pytest.mark.parametrize(("row_tokens", "max_rows"), [(1, 1), (2048, 1), (2048, 3), (8192, 1)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_packer_keeps_every_item_once_within_the_limits(world_size, row_tokens, max_rows, checkpointing):
    items = sample_global_batch(0, 37)
    packer = build_packer(row_tokens, max_rows, checkpointing)
    ranks = packer.pack_items(items, world_size)
    assert len(ranks) == world_size
    assert len(set(map(len, ranks))) == 1
    packed = [item for batches in ranks for rows in batches for item in flatten_rows(rows)]
    assert sorted(map(id, packed)) == sorted(map(id, items))
    for batches in ranks:
        assert all(batches) or all(len(flatten_rows(rows)) <= 1 for rows in batches)
        for rows in batches:
            assert len(rows) <= max_rows
            assert all(len(row) == 1 or 0 < count_tokens(row) <= row_tokens for row in rows)
            if len(flatten_rows(rows)) > 1:
                assert packer.estimator.estimate_peak_bytes(compute_shape(rows)) <= packer.budget_bytes


@pytest.mark.parametrize("conversation_count", [0, 37])
def test_packer_balances_ranks_and_fills_rows(conversation_count):
    packer = build_packer(8192, checkpointing=True)
    for seed in range(5):
        items = sample_global_batch(seed, conversation_count)
        ranks = packer.pack_items(items, 8)
        loads = [
            sum(packer.estimate_flops(item.sample) for rows in batches for item in flatten_rows(rows))
            for batches in ranks
        ]
        assert max(loads) < 1.02 * sum(loads) / 8
        assert len(ranks[0]) <= count_tokens(items) // (8 * 8192) + 2


def test_packer_keeps_the_demo_at_one_micro_batch_per_rank():
    recipe = load_recipe("demo")
    stage = recipe.stages["train1"]
    prompt_builder = init_prompt_builder(recipe.model, ["go"])
    estimator = ActivationEstimator(CostModel(recipe.model, recipe.embodiment.camera), False, False)
    for seed in range(20):
        items = sample_global_batch(seed, prompt_builder=prompt_builder, sample_count=stage.windows)
        ranks = Packer(estimator, stage.row_tokens, stage.rows).pack_items(items, recipe.resources.workers)
        assert list(map(len, ranks)) == [1, 1]
