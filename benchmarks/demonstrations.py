"""`prospect dagger` at 640 x 480, against rendering and saving every step of one episode at a time."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.commands import build_simulator_settings, generate_episodes, run_prospect
from infra.storage.tables import read_table
from navigation.episodes import Episode
from navigation.expert import Expert, ExpertSettings
from navigation.simulators import Simulator
from pipelines.dagger.trajectories import TABLE_FILE
from prospect.actions import Action
from prospect.embodiment import Embodiment
from prospect.images import encode_image


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    with tempfile.TemporaryDirectory() as temporary:
        output_directory = Path(temporary)
        options, tasks = generate_episodes(arguments, output_directory, arguments.instructions)
        outputs, seconds = run_prospect(arguments, output_directory, "dagger", *options)
        rows = read_table(outputs["demonstrations"] / TABLE_FILE).to_pylist()

        os.environ["LP_NUM_THREADS"] = str(os.cpu_count())  # The baseline's simulator may use every core.
        start_time = time.perf_counter()
        baseline_chunks = {}
        with Simulator.start(build_simulator_settings(arguments), Embodiment()) as simulator:
            for task in tasks:
                simulator.load(task.scene)
                baseline_chunks[task.episode.id] = record_demonstration(
                    simulator, task.episode, output_directory
                )
        baseline_seconds = time.perf_counter() - start_time
    if {row["episode_id"]: row["expert"] for row in rows} != baseline_chunks:
        raise SystemExit("The product and the baseline recorded different actions.")
    return {
        "hardware": f"{os.cpu_count()} CPU cores",
        "simulator": simulator.name,
        "episodes": len(tasks),
        "instructions_per_path": arguments.instructions,
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "speedup": baseline_seconds / seconds,
    }


def record_demonstration(
    simulator: Simulator, episode: Episode, output_directory: Path
) -> list[list[Action]]:
    """Roll out the expert on `episode`, save a JPEG at every step, and return the expert's chunks."""
    expert = Expert.start(simulator, episode, ExpertSettings())
    pose = episode.start
    chunks = []
    while chunk := expert.plan_chunk(pose):
        chunks.append(list(chunk))
        for step, action in enumerate(chunk):
            (frame,) = simulator.render_frames([pose])
            (output_directory / f"{episode.id}-{len(chunks)}-{step}.jpg").write_bytes(
                encode_image(frame, "jpeg")
            )
            (pose,) = simulator.apply_actions(pose, [action])
            expert.advance([pose])
        if Action.STOP in chunk:
            break
    return chunks
