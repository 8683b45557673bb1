"""`prospect eval`, against one episode at a time, rendering every step and decoding token by token."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.baseline_agent import BaselineAgent
from benchmarks.commands import build_simulator_settings, generate_episodes, run_prospect
from benchmarks.common import compute_agreement, get_device, get_hardware_name
from infra.storage.tables import read_table
from model.agent import Agent
from model.card import Card
from navigation.episodes import Episode
from navigation.metrics import compute_episode_metrics
from navigation.simulators import Simulator
from pipelines.core.outputs import locate_output
from pipelines.eval.storage import TABLE_FILE
from prospect.actions import Action, Chunk

MAX_STEPS = 120


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    checkpoint = locate_output(arguments.checkpoint)
    card = Card.read(checkpoint)
    with tempfile.TemporaryDirectory() as temporary:
        output_directory = Path(temporary)
        options, tasks = generate_episodes(arguments, output_directory)
        outputs, seconds = run_prospect(
            arguments, output_directory, "eval", checkpoint, *options, f"max_steps={MAX_STEPS}"
        )
        product_actions = read_table(outputs["eval"] / TABLE_FILE)["actions"].to_pylist()

        os.environ["LP_NUM_THREADS"] = str(os.cpu_count())  # The baseline's simulator may use every core.
        start_time = time.perf_counter()
        baseline_actions = []
        agent = Agent.load(checkpoint, str(get_device()))
        with Simulator.start(build_simulator_settings(arguments), card.embodiment) as simulator:
            for task in tasks:
                simulator.load(task.scene)
                baseline_actions.append(roll_out_baseline(simulator, agent, task.episode))
        baseline_seconds = time.perf_counter() - start_time
    return {
        "hardware": get_hardware_name(),
        "simulator": simulator.name,
        "episodes": len(tasks),
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "agreement": compute_agreement(product_actions, baseline_actions, card.model),
        "speedup": baseline_seconds / seconds,
    }


def roll_out_baseline(simulator: Simulator, agent: Agent, episode: Episode) -> list[Action]:
    """Roll out and score `episode` with `BaselineAgent`, and return its actions."""
    policy = BaselineAgent.start(agent, episode.instruction)
    poses = [episode.start]
    actions: list[Action] = []
    chunk: Chunk = ()
    (frame,) = simulator.render_frames(poses)
    while len(actions) < MAX_STEPS and Action.STOP not in chunk:
        chunk = policy.step(frame, chunk)
        for action in chunk:
            poses += simulator.apply_actions(poses[-1], [action])
            (frame,) = simulator.render_frames(poses[-1:])
        actions += chunk
    positions = [pose[:3] for pose in poses]
    compute_episode_metrics(
        positions,
        simulator.compute_geodesic_distances(positions, episode.goals),
        Action.STOP in chunk,
        episode.locations,
        3.0,
    )
    return actions
