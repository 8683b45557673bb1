"""The gradient bytes that one rank passes to collectives in one update of `paper`, on a small model.

The baseline is release 0.3.1's configuration: ZeRO-2, which reduces the gradient after every micro-batch.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import INSTRUCTION, build_model_config
from benchmarks.ranks import run_on_ranks
from benchmarks.train import TURN_COUNTS
from model.batch import fill_rows
from model.card import Card
from model.loading.initialization import init_policy, init_prompt_builder
from pipelines.config.loader import load_recipe
from pipelines.config.stages.train import Train
from pipelines.train.dataloader import SampleSpec, build_packer
from prospect.actions import Action
from prospect.embodiment import Embodiment

BASELINE_ROW_TOKENS = 2048
BASELINE_CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "managed_gradient_accumulation": False,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 2**20, "overlap_comm": False},
}


class ReductionCounter(TorchDispatchMode):
    """Sums the input bytes of every reducing collective, except those of scalars such as the norm."""

    byte_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and "reduce" in func.name():
            inputs = tree_leaves(args[1] if "scatter" in func.name() else args[0])
            self.byte_count += sum(tensor.nbytes for tensor in inputs if tensor.numel() > 1)
        return func(*args, **kwargs or {})


def count_reduced_bytes(stage: Train | None, pass_count: int) -> float:
    """Return the bytes that this rank reduces in one update of `pass_count` micro-batches.

    The unit is the model's size in bfloat16. A `stage` of None measures the baseline.
    """
    import deepspeed

    from pipelines.train.deepspeed_engine import ZeroEngine

    config = build_model_config("tiny").copy_with_overrides({"precision": "bfloat16"})
    module = init_policy(config).language.train()
    model_bytes = sum(parameter.nbytes for parameter in module.parameters())
    if stage:
        groups = [{"params": list(module.parameters()), "lr": stage.learning_rate}]
        engine = ZeroEngine.from_module(module, groups, stage, bf16=True).engine
    else:
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=BASELINE_CONFIG)
    with ReductionCounter() as counter:
        for tokens in torch.randint(module.config.vocab_size, (pass_count, 1, 8)):
            engine.backward(engine(tokens, use_cache=False).logits.float().square().mean())
        engine.step()
    return counter.byte_count / model_bytes


def count_configurations(configurations: Sequence[tuple[Train | None, int]]) -> list[float]:
    """Return `count_reduced_bytes` for each pair of its arguments in `configurations`."""
    return [count_reduced_bytes(stage, pass_count) for stage, pass_count in configurations]


def count_passes(stage: Train, card: Card, world_size: int) -> tuple[int, int]:
    """Return a rank's micro-batch count in one update on R2R's windows, for the product and the baseline."""
    prompt_builder = init_prompt_builder(card.model, [INSTRUCTION])
    sample_specs = list[SampleSpec]()
    for turn_count in TURN_COUNTS:
        chunks = [(Action.FORWARD,) * 4] * turn_count
        for turns in card.model.split_windows(turn_count):
            sample = prompt_builder.build_window_sample(INSTRUCTION, turns, chunks, chunks)
            sample_specs.append(SampleSpec(len(sample_specs), "", turns, sample))
    sample_specs = list(itertools.islice(itertools.cycle(sample_specs), stage.windows))
    sample_specs.sort(key=lambda spec: -len(spec.sample.tree))
    baseline_rows = [
        fill_rows(sample_specs[rank::world_size], BASELINE_ROW_TOKENS) for rank in range(world_size)
    ]
    micro_batches = build_packer(card, stage).pack_items(sample_specs, world_size)[0]
    return len(micro_batches), max(map(len, baseline_rows))


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    recipe = load_recipe("paper")
    stage = next(stage for stage in recipe.stages.values() if isinstance(stage, Train))
    world_size = recipe.resources.workers or 1
    card = Card.from_model(build_model_config("paper"), Embodiment())
    pass_count, baseline_pass_count = count_passes(stage, card, world_size)
    by_rank = run_on_ranks(
        world_size, count_configurations, [(stage, pass_count), (None, baseline_pass_count)]
    )
    multiple, baseline_multiple = map(max, zip(*by_rank, strict=True))
    return {
        "ranks": world_size,
        "passes_per_rank": pass_count,
        "reduced_model_multiple": multiple,
        "baseline_passes_per_rank": baseline_pass_count,
        "baseline_reduced_model_multiple": baseline_multiple,
    }
