"""Applies an evaluation's control condition and lighting to its rollouts."""

import random
from collections.abc import Sequence
from dataclasses import replace

from pipelines.config.stages.evaluation import EvalProtocolConfig, Lighting
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rollout.episode import RolloutConfig
from prospect.errors import InputError


def build_rollout_config(protocol: EvalProtocolConfig, lighting: Lighting, seed: int) -> RolloutConfig:
    """Return the settings with which episodes are rolled out under `protocol` and `lighting`."""
    return RolloutConfig(protocol.max_steps, blind=protocol.control == "blind", lighting=lighting, seed=seed)


def swap_instructions(tasks: Sequence[EpisodeTask], seed: int) -> list[EpisodeTask]:
    """Return `tasks` with each instruction replaced by a different one, sampled from the other tasks."""
    instructions = [task.episode.instruction for task in tasks]
    if len(set(instructions)) < 2:
        raise InputError("`control: shuffled` needs episodes with at least two different instructions.")
    rng = random.Random(seed)
    swapped_tasks = []
    for task in tasks:
        instruction = rng.choice(instructions)
        while instruction == task.episode.instruction:
            instruction = rng.choice(instructions)
        swapped_tasks.append(replace(task, episode=replace(task.episode, instruction=instruction)))
    return swapped_tasks
