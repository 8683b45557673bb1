"""Shared code of the pipeline benchmarks. They time a complete command, including Ray's startup."""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from navigation.episodes import (
    SolvedEpisode,
    get_ground_truth_path,
    read_episodes,
    stream_ground_truth,
    write_episodes,
)
from navigation.simulators import SimulatorSettings
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY, EpisodeTask

PROSPECT = str(Path(sys.executable).with_name("prospect"))
EPISODES_PER_HOUSE = 30


def build_simulator_settings(arguments: argparse.Namespace) -> SimulatorSettings:
    """Return the simulator that `--habitat` selects."""
    return SimulatorSettings(backend="habitat" if arguments.habitat else "builtin", python=arguments.habitat)


def run_prospect(
    arguments: argparse.Namespace, output_directory: Path, *command_arguments: object
) -> tuple[dict[str, Path], float]:
    """Run the `prospect` command, and return each stage's output directory and the elapsed seconds."""
    simulator = f"simulator={build_simulator_settings(arguments).model_dump_json()}"
    command = [
        PROSPECT,
        *map(str, command_arguments),
        simulator,
        f"--out={output_directory}",
        "--json",
    ]
    start_time = time.perf_counter()
    summary = json.loads(subprocess.check_output(command))
    return {name: Path(path) for name, path in summary["outputs"].items()}, time.perf_counter() - start_time


def generate_episodes(
    arguments: argparse.Namespace, output_directory: Path, instructions_per_path: int = 1
) -> tuple[list[str], list[EpisodeTask]]:
    """Generate `--episodes` episodes. Return the command-line options that select them, and their tasks."""
    house_count = max(arguments.episodes // EPISODES_PER_HOUSE, 1)
    paths_per_house = max(EPISODES_PER_HOUSE // instructions_per_path, 1)
    stage = {"kind": "generate", "houses": house_count, "rooms": 3, "episodes_per_scene": paths_per_house}
    (output_directory / "recipe.yaml").write_text(json.dumps({"stages": {"benchmark": stage}}))
    outputs, _ = run_prospect(arguments, output_directory, "run", output_directory / "recipe.yaml")
    stage_directory = outputs["benchmark"]
    episodes_path = output_directory / EPISODES_FILE
    ground_truth_path = get_ground_truth_path(stage_directory / EPISODES_FILE)
    ground_truths = dict(stream_ground_truth(ground_truth_path))
    solved = []
    for episode in read_episodes(stage_directory / EPISODES_FILE, ground_truth_path):
        for index in range(instructions_per_path):
            variant = replace(episode, instruction=episode.instruction + " Wait there." * index)
            solved.append(SolvedEpisode(variant, ground_truths[episode.id]["actions"], 0))
    write_episodes(episodes_path, solved)
    tasks = [
        EpisodeTask("benchmark", episode, stage_directory / SCENES_DIRECTORY / episode.scene)
        for episode in read_episodes(episodes_path, get_ground_truth_path(episodes_path))
    ]
    return [f"--episodes={episodes_path}", f"--scenes={stage_directory / SCENES_DIRECTORY}"], tasks
