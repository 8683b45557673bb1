"""Gradient accumulation and reduction under DeepSpeed, on two ranks without Ray."""

import pytest
import torch
from torch import distributed, nn

from benchmarks.gradients import count_configurations
from benchmarks.ranks import run_on_ranks
from pipelines.config.loader import load_recipe
from pipelines.config.stages.train import Lora, Train
from pipelines.train.lora import add_adapters
from tests.model import tiny
from tests.pipelines.train.synthetic_spec import build_spec, build_trainer

CONFIGURATIONS = [(stage, offload) for stage in (1, 2, 3) for offload in (False, True)]
SMALL_PASS_COUNT = 32
SMALL_GRADIENT = 2**-10
"""bfloat16 has 8 significant bits, so it rounds 1 + SMALL_GRADIENT to 1."""


class Projection(nn.Module):
    """It has 35 parameters, and 11 with adapters of rank 1. Both counts are odd."""

    def __init__(self):
        super().__init__()
        self.q_proj = nn.Linear(7, 4)
        self.scale = nn.Embedding(3, 1)

    def forward(self, weight):
        inputs = torch.ones(7, dtype=torch.bfloat16)
        return weight * (self.q_proj(inputs).float().sum() + self.scale(torch.arange(3)).float().sum())


def accumulate_gradients(zero_stage, offload, use_lora, bucket_elements):
    """Return each update's gradient by parameter name, recovered from Adam's first moment."""
    from deepspeed.utils import safe_get_full_optimizer_state

    from pipelines.train import deepspeed_engine

    deepspeed_engine.MAX_BUCKET_ELEMENTS = bucket_elements
    module = Projection().bfloat16()
    if use_lora:
        add_adapters(module, Lora(rank=1, alpha=1), seed=0)
        nn.init.constant_(module.q_proj.lora_A.default.weight, 1 / 4)
        nn.init.constant_(module.q_proj.lora_B.default.weight, 1 / 4)
    settings = {"zero": zero_stage, "offload_optimizer": offload, "max_gradient_norm": 1e6}
    trained = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    first, *others = trained.values()
    groups = [{"params": parameters, "lr": 1.0, "betas": (0.0, 0.9)} for parameters in ([first], others)]
    engine = deepspeed_engine.ZeroEngine.from_module(
        module, groups, Train(kind="train", trajectories=["unused"], **settings), bf16=True
    )
    gradients = []
    for small_pass_count in SMALL_PASS_COUNT, 1:
        for weight in [1, *[SMALL_GRADIENT] * small_pass_count]:
            engine.backward(engine.engine(weight * (1 + 2 * distributed.get_rank())))
        engine.update_weights(0.0)
        gradients.append(
            {name: safe_get_full_optimizer_state(parameter, "exp_avg") for name, parameter in trained.items()}
        )
    return gradients


def accumulate_in_all_configurations():
    return {
        (*configuration, use_lora, bucket_elements): accumulate_gradients(
            *configuration, use_lora, bucket_elements
        )
        for configuration in CONFIGURATIONS
        for use_lora in (False, True)
        for bucket_elements in (6, 2**20)
    }


@pytest.fixture(scope="module")
def gradients_by_rank():
    return run_on_ranks(2, accumulate_in_all_configurations)


@pytest.mark.integration
@pytest.mark.parametrize("bucket_elements", [6, 2**20], ids=["small buckets", "one bucket"])
@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(("zero_stage", "offload"), CONFIGURATIONS)
def test_accumulation_in_bfloat16_keeps_small_gradients(
    gradients_by_rank, zero_stage, offload, use_lora, bucket_elements
):
    for gradients in gradients_by_rank:
        updates = gradients[zero_stage, offload, use_lora, bucket_elements]
        for update, small_pass_count in zip(updates, (SMALL_PASS_COUNT, 1), strict=True):
            assert sum(gradient.numel() for gradient in update.values()) == (11 if use_lora else 35)
            for name, gradient in update.items():
                expected = (1 + 3) * (1 + small_pass_count * SMALL_GRADIENT)
                expected *= 7 / 4 if "lora_B" in name else 1
                assert gradient.flatten().tolist() == [expected] * gradient.numel(), name


@pytest.mark.integration
def test_paper_recipe_reduces_twice_model_bytes_for_any_pass_count():
    stages = load_recipe("paper").stages
    train1 = stages["train1"]
    train2 = stages["train2"]
    configurations = [
        (train1, 1),
        (train1, 5),
        (train2, 5),
        (train1.copy_with_overrides({"zero": 2}), 5),
        (None, 5),
    ]
    assert run_on_ranks(2, count_configurations, configurations) == [[2, 2, 2, 5, 5]] * 2


def record_losses(runs):
    return [
        [metrics["loss"] for metrics in build_trainer(spec, zero=stage).iterate_updates()]
        for spec, stage in runs
    ]


@pytest.mark.integration
def test_bfloat16_training_follows_float32_loss_curve(tmp_path):
    settings = {"steps": 30, "learning_rate": 4e-3, "vision_learning_rate": 1e-3, "decay_to": 0.5}
    float32, bfloat16 = (
        build_spec(tmp_path / precision, tiny.build_config(precision=precision), **settings)
        for precision in ("float32", "bfloat16")
    )
    (expected, *curves), _ = run_on_ranks(2, record_losses, [(float32, 1), (bfloat16, 1), (bfloat16, 2)])
    assert expected[-1] < expected[0] / 3
    for actual in curves:
        assert actual != expected
        assert actual == pytest.approx(expected, rel=0.02)
