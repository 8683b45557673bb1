"""Qwen-VL backbones under DeepSpeed."""

import pytest

from benchmarks.ranks import run_on_ranks
from model.card import Card
from model.cost import CHARACTERS_PER_TOKEN
from model.loading.initialization import init_prompt_builder
from pipelines.config.loader import load_recipe
from pipelines.data.frame_datasets import DatasetSize
from pipelines.orchestration.training_memory import TrainingMemory
from prospect.embodiment import Embodiment
from tests.model.paper_size import build_window
from tests.model.qwen_size import build_full_size_config
from tests.model.tiny import QWEN_FIELDS, build_config
from tests.pipelines.commands import assert_same_weights, read_weights
from tests.pipelines.orchestration.test_training_memory import LORA, OFFLOAD, measure_memory
from tests.pipelines.train.synthetic_spec import build_spec, build_trainer, train_and_export


def train_with_zero(spec, zero):
    train_and_export(build_trainer(spec, zero=zero), spec.output_directory / f"zero-{zero}")


@pytest.mark.long
@pytest.mark.parametrize("family", QWEN_FIELDS)
def test_trainer_with_zero_3_on_two_ranks_matches_one_rank(family, tmp_path):
    config = build_config(action_history="masked", window=3, **QWEN_FIELDS[family])
    spec = build_spec(tmp_path, config, steps=2, activation_checkpointing=True)
    run_on_ranks(1, train_with_zero, spec, 1)
    run_on_ranks(2, train_with_zero, spec, 3)
    assert_same_weights(read_weights(tmp_path / "zero-3"), read_weights(tmp_path / "zero-1"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "world_size", "settings"),
    [
        ("qwen3_vl", 8, {"row_tokens": 6144}),
        ("qwen3_vl", 1, OFFLOAD | LORA),
        ("qwen3_vl", 8, {"activation_checkpointing": False, "row_tokens": 2048}),
        ("qwen2_5_vl", 8, {"activation_checkpointing": False, "row_tokens": 2048}),
    ],
    ids=str,
)
def test_gpu_estimate_for_full_size_qwen_is_within_10_percent_of_the_peak(family, world_size, settings):
    config, _ = build_full_size_config(family, action_history="masked")
    card = Card.from_model(config, Embodiment())
    stage = load_recipe("frontier").stages["train1"].copy_with_overrides(settings)
    window = build_window(8, 8, init_prompt_builder(config, ["go"]))
    row = [window] * (stage.row_tokens // len(window.sample.tree))
    # The estimate is for a full row.
    stage = stage.copy_with_overrides({"row_tokens": len(row) * len(window.sample.tree)})
    # Accumulated gradients are resident only from an update's second micro-batch.
    peak_bytes = max(measure_memory(card, stage, world_size, [[row], [row]]).gpu_bytes)
    episodes = DatasetSize([22], max_text_length=30 * CHARACTERS_PER_TOKEN)
    estimate = TrainingMemory(card, stage, world_size, episodes, []).gpu_bytes
    assert estimate == pytest.approx(peak_bytes, rel=0.1)
