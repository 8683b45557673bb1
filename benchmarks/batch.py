"""Turns of many episodes at once, against the `turn` baseline taking them one at a time."""

import argparse
from typing import Any

from benchmarks.baseline_agent import BaselineAgent
from benchmarks.common import (
    INSTRUCTION,
    build_agent,
    build_model_config,
    compute_agreement,
    generate_frames,
    get_hardware_name,
    time_call,
)
from prospect.actions import Chunk

STREAM_COUNT = 32
TURN_COUNT = 16
"""A rollout worker's default batch, and an R2R episode's length."""
BASELINE_STREAM_COUNT = 8


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size)
    agent = build_agent(config)
    images = generate_frames(arguments.size, STREAM_COUNT * TURN_COUNT)
    images = images.reshape(TURN_COUNT, STREAM_COUNT, *images.shape[1:])

    def run_product() -> list[list[Chunk]]:
        streams = [agent.start(INSTRUCTION) for _ in range(STREAM_COUNT)]
        return [[decision.chunk for decision in agent.step(streams, frames)] for frames in images]

    def run_baseline(stream_count: int) -> list[Chunk]:
        episodes = (BaselineAgent.start(agent, INSTRUCTION) for _ in range(stream_count))
        return [
            episode.step(images[turn, index], chunks[turn - 1][index] if turn else ())
            for index, episode in enumerate(episodes)
            for turn in range(TURN_COUNT)
        ]

    _, warm_up_seconds = time_call(run_product)
    chunks, seconds = time_call(run_product)
    run_baseline(1)
    baseline_chunks, baseline_seconds = time_call(run_baseline, BASELINE_STREAM_COUNT)
    product_chunks = [
        chunks[turn][index] for index in range(BASELINE_STREAM_COUNT) for turn in range(TURN_COUNT)
    ]
    rate = STREAM_COUNT * TURN_COUNT / seconds
    baseline_rate = len(baseline_chunks) / baseline_seconds
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "turns_per_second": rate,
        "warm_up_s": warm_up_seconds,
        "baseline_turns_per_second": baseline_rate,
        "agreement": compute_agreement(product_chunks, baseline_chunks, config),
        "speedup": rate / baseline_rate,
    }
