"""The worker of the `import` stage, which reads or renders each trajectory's frames and stores them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from navigation.geometry import Pose
from navigation.simulators import Simulator, SimulatorError, SimulatorSettings
from navigation.simulators.restarting import RestartingSimulator
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.dagger import trajectories
from pipelines.dagger.formats import Entry, select_frame_indices
from pipelines.dagger.source_frames import read_frame
from pipelines.data.frame_datasets import store_rows
from pipelines.data.scenes import download_scene
from prospect.actions import Action
from prospect.embodiment import Embodiment
from prospect.images import encode_image

GOAL_RADIUS_METRES = 1.0
"""The distance from its goal within which a replay must end. StreamVLN's recordings end within 0.5 m."""


@dataclass(frozen=True)
class ImportItem:
    """A trajectory to import, with its index in the listing and the episode that has its id, if any."""

    key: int
    entry: Entry
    task: EpisodeTask | None


class Replay(NamedTuple):
    """The pose before each action of a trajectory, and whether the last pose is at the goal."""

    poses: list[Pose]
    reaches_goal: bool


def replay_actions(simulator: Simulator, entry: Entry, task: EpisodeTask) -> Replay:
    """Load the scene of `task`, and execute the actions of `entry` from the episode's start."""
    simulator.load(download_scene(task.scene))
    start = task.episode.start
    moves = [Action(code) for code in entry.actions[:-1]]
    poses = [start, *simulator.apply_actions(start, moves)]
    goal_distance = simulator.compute_geodesic_distances([poses[-1][:3]], task.episode.goals)[0]
    return Replay(poses, goal_distance < GOAL_RADIUS_METRES)


class ImportWorker:
    """Stores trajectories in `output_directory`. It starts a simulator only if one of them has no frames."""

    def __init__(
        self,
        dataset_name: str,
        embodiment: Embodiment,
        simulator_settings: SimulatorSettings,
        output_directory: Path,
        has_gpu: bool,
    ) -> None:
        self._dataset_name = dataset_name
        self._embodiment = embodiment
        self._simulator_settings = simulator_settings
        self._output_directory = output_directory
        self._has_gpu = has_gpu

    def __call__(self, items: Sequence[ImportItem]) -> pa.Table:
        """Store the frames of `items`, and return one row for each of their instructions."""
        rows = (row for item in items for row in self._build_rows(item))
        return store_rows(self._output_directory, trajectories.SCHEMA, rows)

    @functools.cached_property
    def _simulator(self) -> Simulator:
        return RestartingSimulator.start(self._simulator_settings, self._embodiment, self._has_gpu)

    def _build_rows(self, item: ImportItem) -> Iterator[tuple[dict[str, Any], list[bytes]]]:
        entry = item.entry
        chunks = entry.chunks
        images = [read_frame(file, self._embodiment.camera) for file in entry.files]
        outcome = "stopped"
        failure = None
        if item.task and not images:
            try:
                replay = replay_actions(self._simulator, entry, item.task)
                images = self._render_frames(replay.poses)
                outcome = "stopped" if replay.reaches_goal else "off_course"
            except SimulatorError as error:
                outcome = "simulator_failure"
                failure = str(error)
        row = {
            "dataset": self._dataset_name,
            "episode_id": entry.id,
            "scene": item.task and item.task.episode.scene,
            "outcome": outcome,
            "failure": failure,
            "usable": outcome == "stopped",
            "turns": len(chunks),
            "expert_turns": len(chunks),
            "executed": chunks,
            "expert": chunks,
        }
        return ((row | {"instruction": instruction}, images) for instruction in entry.instructions)

    def _render_frames(self, poses: list[Pose]) -> list[bytes]:
        """Return the JPEG frames to store for a trajectory that has one of `poses` before each action."""
        selected_poses = [poses[index] for index in select_frame_indices(len(poses))]
        return [encode_image(frame, "jpeg") for frame in self._simulator.render_frames(selected_poses)]
