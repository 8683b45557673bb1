"""Updates an hour of the `rl` stage, against `generate` and one training sequence for each rollout.

Both start from `--checkpoint`, and have the same episodes, simulator, packing, loss and DeepSpeed engine.
Both drop the groups whose rewards are equal, and neither replaces them. It runs on one CPU rank.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.baseline_groups import roll_out_group
from benchmarks.commands import build_simulator_settings, generate_episodes
from benchmarks.ranks import run_on_ranks
from model.agent import Agent
from model.card import Card
from navigation.simulators import Simulator
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.core.outputs import locate_output
from pipelines.rl.episode_sampler import EpisodeSampler
from pipelines.rl.groups import build_result, score_group
from pipelines.rl.reward_terms import load_reward_terms
from pipelines.rl.spec import RlSpec
from pipelines.rollout.episode import RolloutConfig

MAX_EPISODES = 300
STAGE = {
    "kind": "rl",
    "episodes": "benchmark",
    "steps": 4,
    "oversampling": 1,
    "episodes_per_scene": 8,
    "max_steps": 64,
    "success_distance": 1,
    "rewards": {"success": 1, "distance": 1},
    "learning_rate": 1e-5,
    "vision_learning_rate": 1e-5,
    "row_tokens": 256,
    "rows": 16,
    "simulators": 1,
}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    checkpoint_directory = locate_output(arguments.checkpoint)
    card = Card.read(checkpoint_directory)
    if card.model.backbone.is_qwen_vl:
        raise SystemExit("The baseline's `generate` lacks Qwen-VL's positions. Use another --checkpoint.")
    stage = ReinforcementLearning.model_validate(STAGE | {"checkpoint": arguments.checkpoint})
    arguments.episodes = min(arguments.episodes, MAX_EPISODES)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        _, tasks = generate_episodes(arguments, directory)
        simulator = build_simulator_settings(arguments)
        spec = RlSpec(
            stage,
            card,
            0,
            stage.steps,
            tasks,
            simulator,
            start=checkpoint_directory,
            output_directory=directory,
        )
        return run_on_ranks(1, compare_updates, spec)[0]


def compare_updates(spec: RlSpec) -> dict[str, Any]:
    """Alternate between the two ways, so that a change in the machine's load affects both."""
    from pipelines.rl.trainer import RlTrainer

    ways = {"": RlTrainer.from_spec(spec, torch.device("cpu")).iterate_updates()}
    ways["baseline_"] = iterate_baseline_updates(spec)
    records: dict[str, list[dict[str, float]]] = {prefix: [] for prefix in ways}
    for _ in range(spec.steps):
        for prefix, updates in ways.items():
            start_time = time.perf_counter()
            metrics = next(updates)
            records[prefix].append(metrics | {"seconds": time.perf_counter() - start_time})
    figures: dict[str, Any] = {
        "hardware": f"1 of {os.cpu_count()} CPU cores",
        "rollouts_per_update": spec.stage.groups * spec.stage.group_size,
    }
    for prefix, (_, *timed_records) in records.items():  # The first update starts the simulator.
        means = {
            name: statistics.fmean(record[name] for record in timed_records) for name in timed_records[0]
        }
        figures[f"{prefix}updates_per_hour"] = 3600 / means["seconds"]
        for name in "rollout_time_share", "shared_turn_share", "turns", "reward", "groups", "kl_old":
            if name in means:
                figures[prefix + name] = means[name]
    return figures | {"speedup": figures["updates_per_hour"] / figures["baseline_updates_per_hour"]}


def iterate_baseline_updates(spec: RlSpec) -> Iterator[dict[str, float]]:
    """Run the updates of `spec` in the plain way, and yield the metrics of each."""
    from pipelines.rl.collector import Collection
    from pipelines.rl.trainer import RlTrainer

    stage = spec.stage
    trainer = RlTrainer.from_spec(spec, torch.device("cpu"))
    agent = Agent(trainer.model.module.policy, trainer.encoders.spatial, trainer.prompt_builder)
    sampler = EpisodeSampler(spec.tasks, spec.seed, stage.episodes_per_scene, stage.group_size)
    terms = load_reward_terms(stage.rewards)
    config = RolloutConfig(stage.max_steps, endpoints_only=True)
    torch.manual_seed(spec.seed)
    with Simulator.start(spec.simulator, spec.card.embodiment) as simulator:
        for step in range(spec.steps):
            start_time = time.perf_counter()
            groups = []
            for index in range(stage.groups):
                tasks = sampler.build_group(step, index)
                rollouts, traces = roll_out_group(agent, simulator, tasks, config, stage.temperature)
                results = [build_result(rollout, stage.success_distance) for rollout in rollouts]
                groups.append(score_group(index, traces, results, terms, stage.standardize_advantages))
            rollout_seconds = time.perf_counter() - start_time
            kept_groups = {group.index: group for group in groups if group.advantages}
            turn_counts = {index: group.turn_count for index, group in kept_groups.items()}
            metrics = trainer.updater.update_policy(step, Collection(kept_groups, turn_counts, {}))
            yield metrics | {
                "rollout_time_share": rollout_seconds / (time.perf_counter() - start_time),
                "turns": statistics.fmean(group.turn_count / stage.group_size for group in groups),
                "reward": statistics.fmean(reward for group in groups for reward in group.rewards),
                "groups": len(kept_groups),
            }
