"""Forward and backward passes over R2R's mix of windows.

The baseline has padded pairs, a dense mask, activation checkpointing, logits everywhere and live teachers.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from benchmarks.common import (
    INSTRUCTION,
    build_model_config,
    generate_frames,
    get_device,
    get_hardware_name,
    time_call,
)
from model.activations import ActivationEstimator
from model.batch import Batch, Colour, Column, Example, collate_examples
from model.config import ModelConfig
from model.cost import CostModel
from model.loading.initialization import init_policy, init_predictors, init_prompt_builder, init_teachers
from model.modules.training_model import TrainingModel
from model.packing import Packer
from model.tokens.prompt_builder import TokenizedSample
from prospect.actions import MOVES
from prospect.embodiment import Camera

TURN_COUNTS = [7, 10, 12, 14, 15, 17, 19, 22]
"""Turn counts of eight trajectories, with about the mean of R2R val-unseen's ground truth."""
ROW_TOKENS = {"tiny": 512, "paper": 2048}
CHECKPOINTED_ROW_FACTOR = 3
"""How much longer the rows are with activation checkpointing, as in the `paper` recipe."""


@dataclass
class Window:
    """One training sample, with its frames as uint8 [frames, height, width, 3]."""

    sample: TokenizedSample
    turns: range
    frames: torch.Tensor
    """From the episode's start to the frame after the window."""
    colour: Colour
    """Colour jitter. It differs per window, as in the `paper` recipe, so no frame encoding is shared."""

    def build_example(self, config: ModelConfig, semantic: torch.Tensor, spatial: torch.Tensor) -> Example:
        """Return the training example, given the teachers' latents [frames, tokens, width]."""

        def get_latents(column: Column, turns: list[int]) -> torch.Tensor:
            return (semantic if column == "semantic" else spatial)[turns]

        return Example.from_recording(
            config, self.sample, self.turns, self.frames.__getitem__, get_latents, self.colour
        )


def time_best_run(function: Callable[..., float], *arguments: object) -> tuple[float, float]:
    """Return the result and the seconds of the faster of two calls. The first may include compilation."""
    return min((time_call(function, *arguments) for _ in range(2)), key=lambda result: result[1])


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size)
    rng = np.random.default_rng(0)
    prompt_builder = init_prompt_builder(config, [INSTRUCTION])
    teachers = init_teachers(config).to(get_device())
    training_model = (
        TrainingModel(config, init_policy(config), init_predictors(config)).to(get_device()).train()
    )
    training_model.compile_for_device(get_device())
    windows = []
    for turn_count in TURN_COUNTS:
        chunks = [tuple(MOVES[move] for move in chunk) for chunk in rng.integers(3, size=(turn_count, 4))]
        images = torch.from_numpy(generate_frames(arguments.size, turn_count + 1, turn_count))
        for turns in config.split_windows(turn_count):
            sample = prompt_builder.build_window_sample(INSTRUCTION, turns, chunks, chunks)
            colour = rng.uniform(0.8, 1.2, 3)
            windows.append(Window(sample, turns, images[: turns.stop + 1], tuple(colour.tolist())))

    def build_examples(group: list[Window]) -> list[Example]:
        encoded = teachers.encode_sequences([window.frames for window in group])
        return [window.build_example(config, *pair) for window, pair in zip(group, encoded, strict=True)]

    zero_losses: list[torch.Tensor] = []

    def score_every_token(_module: object, _inputs: object, output: Any) -> None:
        """Repeat the work that transformers does when given `labels`, with a loss weight of zero."""
        logits = training_model.policy.language.get_output_embeddings()(output)
        zero_losses.append(0 * logits.float().log_softmax(-1)[..., 0].sum())

    def collate_rows(rows: list[list[Example]]) -> Batch:
        return collate_examples(rows, 1 / (4 * sum(TURN_COUNTS)), 1 / sum(TURN_COUNTS))

    def run_forward_backward(batch: Batch) -> torch.Tensor:
        loss = training_model(batch.to(get_device())).total
        (loss + sum(zero_losses)).backward()
        zero_losses.clear()
        return loss.detach()

    cached_examples = build_examples(windows)
    cost = CostModel(config, Camera())

    def run_product(checkpointing: bool = False) -> float:
        row_tokens = ROW_TOKENS[arguments.size] * (CHECKPOINTED_ROW_FACTOR if checkpointing else 1)
        packer = Packer(ActivationEstimator(cost, checkpointing, False), row_tokens)
        (micro_batches,) = packer.pack_items(cached_examples)
        return float(sum(run_forward_backward(collate_rows(rows)) for rows in micro_batches))

    @torch.compiler.set_stance("force_eager")
    def run_baseline() -> float:
        pairs = (windows[start : start + 2] for start in range(0, len(windows), 2))
        return float(
            sum(
                run_forward_backward(collate_rows([[example] for example in build_examples(pair)]))
                for pair in pairs
            )
        )

    _, warm_up_seconds = time_call(run_product)
    loss, seconds = time_best_run(run_product)
    training_model.policy.enable_activation_checkpointing()
    _, checkpointed_seconds = time_best_run(run_product, True)
    training_model.policy.flex_on = None
    training_model.policy.decoder.norm.register_forward_hook(score_every_token)
    baseline_loss, baseline_seconds = time_best_run(run_baseline)
    if not math.isclose(loss, baseline_loss, rel_tol=1e-4 if config.precision == "float32" else 2e-2):
        raise SystemExit(f"The product's loss is {loss}, and the baseline's is {baseline_loss}.")
    flops = sum(
        3 * (cost.estimate_language_flops(len(example.sample.tree)) + cost.vision_flops * len(example.frames))
        for example in cached_examples
    )
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "windows_per_second": len(windows) / seconds,
        "useful_tflop_per_second": flops / seconds / 1e12,
        "checkpointed_windows_per_second": len(windows) / checkpointed_seconds,
        "warm_up_s": warm_up_seconds,
        "baseline_windows_per_second": len(windows) / baseline_seconds,
        "speedup": baseline_seconds / seconds,
    }
