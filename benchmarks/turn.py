"""One turn of one stream, from an RGB array to a chunk, against eager encoders and `generate`."""

import argparse
import statistics
from typing import Any

from benchmarks.baseline_agent import BaselineAgent
from benchmarks.common import (
    INSTRUCTION,
    build_agent,
    build_camera,
    build_model_config,
    compute_agreement,
    generate_frames,
    get_hardware_name,
    time_call,
)
from prospect.actions import Chunk

TURN_COUNT = 128


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    config = build_model_config(arguments.size)
    images = generate_frames(arguments.size, TURN_COUNT)
    agent = build_agent(config)

    def run_product() -> list[tuple[Chunk, float]]:
        stream = agent.start(INSTRUCTION)
        return [
            time_call(lambda frame: agent.step([stream], frame[None])[0].chunk, image) for image in images
        ]

    warm_up_seconds = agent.warm_up(build_camera(arguments.size))
    chunks, seconds = zip(*run_product(), strict=True)
    baseline = BaselineAgent.start(agent, INSTRUCTION)
    turns = zip(images, [(), *chunks], strict=False)
    baseline_results = [time_call(baseline.step, image, executed) for image, executed in turns]
    baseline_chunks, baseline_seconds = zip(*baseline_results, strict=True)
    median = statistics.median
    return {
        "hardware": get_hardware_name(),
        "size": arguments.size,
        "turn_ms": 1e3 * median(seconds),
        "window_restart_ms": 1e3 * median(seconds[config.window :: config.window]),
        "turns_8_to_15_ms": 1e3 * median(seconds[8:16]),
        "turns_120_to_127_ms": 1e3 * median(seconds[120:]),
        "warm_up_s": warm_up_seconds,
        "baseline_turn_ms": 1e3 * median(baseline_seconds),
        "agreement": compute_agreement(list(chunks), list(baseline_chunks), config),
        "speedup": median(baseline_seconds) / median(seconds),
    }
