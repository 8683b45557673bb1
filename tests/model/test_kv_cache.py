from argparse import Namespace

import numpy as np
import pytest
import torch

from benchmarks import kv_cache as kv_cache_benchmark
from model.kv_cache import BLOCK_SIZE, KVCache
from prospect.actions import Action
from tests.model.cpu_graphs import CPU, CpuGraphExecutor
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_frames


@pytest.mark.integration
def test_step_last_turn_of_window_copies_only_new_tokens():
    counts = kv_cache_benchmark.run(Namespace(size="tiny"))
    assert counts["copied_bytes"] == counts["new_token_bytes"] < counts["baseline_copied_bytes"] / 8


def test_allocate_range_reuses_first_released_range_that_fits():
    cache = KVCache((1, 2, 1, 4), torch.float32, CPU)
    ranges = {count: cache.allocate_range(count) for count in (100, 128, 300, 1)}
    assert [cache_range.start // BLOCK_SIZE for cache_range in ranges.values()] == [1, 2, 3, 6]
    del ranges[100], ranges[300]
    ranges |= {count: cache.allocate_range(count) for count in (200, 500, 5)}
    assert [ranges[count].start // BLOCK_SIZE for count in (200, 500, 5)] == [3, 7, 1]


def test_step_many_episodes_in_sequence_keeps_capacity(tiny):
    agent = tiny.build_agent()
    capacities = set()
    for _ in range(4):
        stream = agent.start(INSTRUCTIONS[0])
        for frame in generate_frames(3):
            agent.step([stream], frame[None])
        capacities.add(agent.kv_cache.capacity)
    assert len(capacities) == 1


@pytest.mark.integration
def test_step_after_stream_with_nan_gives_unchanged_logits():
    tiny = TinyModel()
    token_id = tiny.prompt_builder.tokenizer.token_to_id("sofa")
    tiny.policy.language.get_input_embeddings().weight.data[token_id] = np.nan
    agent = tiny.build_agent(CpuGraphExecutor())
    images = generate_frames(2)
    (expected,) = agent.step([agent.start("go")], images[1:])
    corrupt, concurrent = agent.step([agent.start("sofa " * 30), agent.start("go")], images)
    (subsequent,) = agent.step([agent.start("go")], images[1:])
    assert np.isnan(corrupt.logits).all()
    np.testing.assert_allclose([concurrent.logits, subsequent.logits], [expected.logits] * 2, atol=1e-5)


def test_step_oversized_executed_chunk_raises_and_keeps_stream(tiny):
    agent = tiny.build_agent()
    images = generate_frames(2)
    streams = [agent.start("go"), agent.start("go")]
    agent.step(streams, images[[0, 0]])
    streams[0].executed = (Action.FORWARD,) * 1000
    with pytest.raises(ValueError, match="overflows its window"):
        agent.step(streams, images[[1, 1]])
    streams[0].executed = streams[1].executed
    first, second = agent.step(streams, images[[1, 1]])
    np.testing.assert_allclose(first.logits, second.logits, atol=1e-5)
