"""`prospect plan`'s memory figures at the paper's size, against DeepSpeed on fake tensors."""

import pytest

from benchmarks.ranks import run_on_ranks
from model.card import Card
from model.cost import CHARACTERS_PER_TOKEN
from pipelines.config.loader import load_recipe
from pipelines.data.frame_datasets import DatasetSize
from pipelines.orchestration.training_memory import TrainingMemory
from pipelines.train.batching import build_packer
from prospect.embodiment import Embodiment
from tests.model.paper_size import (
    CONFIG,
    build_conversation,
    build_window,
    compute_shape,
    sample_global_batch,
)
from tests.pipelines.train.fake_training import measure_training_memory

pytestmark = pytest.mark.integration

CARD = Card.from_model(CONFIG, Embodiment())
ANSWER_LENGTH = 2000
EPISODES = DatasetSize([22], max_text_length=30 * CHARACTERS_PER_TOKEN)
CLIPS = DatasetSize([32], max_text_length=ANSWER_LENGTH * CHARACTERS_PER_TOKEN)
OFFLOAD = {"zero": 2, "offload_optimizer": True}
LORA = {"lora": {"rank": 16, "alpha": 32}, "vision_learning_rate": 0, "row_tokens": 4096}
FEWER_GPUS_TABLE = [  # The configurations that the manual recommends for fewer GPUs.
    pytest.param(8, 80e9, {}, id="8 x 80 GB"),
    pytest.param(8, 40e9, {"zero": 3}, id="8 x 40 GB", marks=pytest.mark.long),
    pytest.param(1, 80e9, OFFLOAD, id="1 x 80 GB"),
    pytest.param(1, 24e9, OFFLOAD | LORA, id="1 x 24 GB"),
]


def load_stage(name, settings):
    return load_recipe("paper").stages[name].copy_with_overrides(settings)


def find_worst_micro_batch(stage, items, world_size):
    packer = build_packer(CARD, stage)

    def estimate_peak_bytes(rows):
        return packer.estimator.estimate_peak_bytes(compute_shape(rows))

    return max(
        (rows for batches in packer.pack_items(items, world_size) for rows in batches),
        key=estimate_peak_bytes,
    )


def measure_memory(card, stage, world_size, micro_batches):
    return run_on_ranks(1, measure_training_memory, card, stage, world_size, micro_batches)[0]


@pytest.mark.parametrize(("world_size", "capacity", "settings"), FEWER_GPUS_TABLE)
def test_gpu_estimate_is_within_10_percent_of_the_peak_and_fits(world_size, capacity, settings):
    first, second = (load_stage(name, settings) for name in ("train1", "train2"))
    memory_settings = {"zero", "activation_checkpointing", "row_tokens", "rows", "vision_learning_rate"}
    assert first.model_dump(include=memory_settings) == second.model_dump(include=memory_settings)
    micro_batches = [
        find_worst_micro_batch(first, sample_global_batch(0), world_size),
        find_worst_micro_batch(
            second,
            [*sample_global_batch(0, 36, sample_count=127), build_conversation(32, ANSWER_LENGTH)],
            world_size,
        ),
    ]
    measured = measure_memory(CARD, first, world_size, micro_batches)
    estimates = [
        TrainingMemory(CARD, first, world_size, EPISODES, []),
        TrainingMemory(CARD, second, world_size, EPISODES, [CLIPS]),
    ]
    expected = [measured.gpu_bytes[0], max(measured.gpu_bytes)]  # Stage 2 has windows too.
    assert [estimate.gpu_bytes for estimate in estimates] == pytest.approx(expected, rel=0.1)
    assert estimates[0].offloaded_bytes == pytest.approx(measured.offloaded_bytes, rel=0.05)
    assert max(*expected, *(estimate.gpu_bytes for estimate in estimates)) < capacity


def test_packed_short_windows_need_no_more_memory_than_full_ones():
    """Without checkpointing, where a frame costs most. Both networks are a quarter as deep as the paper's."""
    layers = {"vision": {"num_hidden_layers": 7}, "language": {"num_hidden_layers": 7}}
    card = Card.from_model(CONFIG.copy_with_overrides({"backbone": layers}), Embodiment())
    stage = load_stage("train1", {"activation_checkpointing": False, "row_tokens": 4096})
    short_windows = [build_window(8, 1) for _ in range(13)]
    assert sum(len(window.sample.tree) for window in short_windows) <= stage.row_tokens
    ((packed, *_),) = build_packer(card, stage).pack_items(short_windows)
    micro_batches = [[[build_window(8, 8)] * 2], packed, [short_windows]]
    full_bytes, packed_bytes, token_packed_bytes = measure_memory(card, stage, 8, micro_batches).gpu_bytes
    estimate = TrainingMemory(card, stage, 8, EPISODES, []).gpu_bytes
    assert packed_bytes < 1.05 * full_bytes < token_packed_bytes - 10e9
    assert estimate == pytest.approx(max(full_bytes, packed_bytes), rel=0.1)
