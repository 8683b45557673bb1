"""Fakes of an agent and a simulator on a GPU. Each call sleeps for as long as the real one takes."""

import collections
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from model.tokens.chunks import PREFIXES, Decision
from navigation.episodes import Episode, get_ground_truth_path, read_episodes, stream_ground_truth
from navigation.geometry import Point, Pose
from pipelines.core.episode_datasets import EpisodeTask
from prospect.actions import CHUNK_LENGTH, Action, Chunk

AGENT_STEP_SECONDS = 0.007
AGENT_STREAM_SECONDS = 0.010
"""`Agent.step` takes the first, plus the second for each stream."""
RENDER_SECONDS = 0.004
"""An assumption, as are the next three: one 640 x 480 frame, with its readback and transfer."""
ACTION_SECONDS = 0.00025
DISTANCE_SECONDS = 0.0001
SCENE_LOAD_SECONDS = 3.0
WARM_UP_SECONDS = 10.0
"""An assumption for `Agent.warm_up`. Like loading the weights, it comes before the measured time."""

MAX_STEPS = 500
STEP_LIMIT_FRACTION = 0.05
R2R_VAL_UNSEEN_SCENES = [
    (18, 36, 6),
    (39, 58, 16),
    (102, 49, 10),
    (132, 50, 12),
    (141, 57, 16),
    (159, 58, 17),
    (177, 60, 22),
    (252, 55, 16),
    (255, 65, 15),
    (264, 57, 13),
    (300, 58, 13),
]
"""Each scene's episode count, and the mean and standard deviation of its ground truth's action counts."""
INSTRUCTIONS_PER_PATH = 3


@dataclass
class TimedStream:
    """The state of one episode of `TimedAgent`."""

    remaining_actions: int
    executed: Chunk = ()


class TimedAgent:
    """An instruction is the number of actions to take. The last is STOP, and the others are FORWARD."""

    def __init__(self) -> None:
        self._decisions = {}
        for remaining_actions in range(1, CHUNK_LENGTH + 2):
            actions = [
                Action.FORWARD if len(prefix) + 1 < remaining_actions else Action.STOP for prefix in PREFIXES
            ]
            self._decisions[remaining_actions] = Decision(np.eye(len(Action), dtype=np.float32)[actions])

    def start(self, instruction: str) -> TimedStream:
        return TimedStream(int(instruction))

    def step(self, streams: Sequence[TimedStream], frames: np.ndarray) -> list[Decision]:
        time.sleep(AGENT_STEP_SECONDS + AGENT_STREAM_SECONDS * len(frames))
        for stream in streams:
            stream.remaining_actions -= len(stream.executed)
        return [self._decisions[min(stream.remaining_actions, CHUNK_LENGTH + 1)] for stream in streams]


class TimedSimulator:
    """A fake `Simulator`. Its frames have one pixel, so that 8 workers need little CPU time."""

    name = "builtin 1"

    def project_to_floor(self, points: Sequence[Point]) -> list[Point]:
        """Return `points`, which already lie on the floor."""
        return list(points)

    def __init__(self) -> None:
        self._scene: Path | None = None

    def load(self, scene: Path) -> None:
        if scene != self._scene:
            time.sleep(SCENE_LOAD_SECONDS)
            self._scene = scene

    def apply_actions(self, pose: Pose, actions: Sequence[Action]) -> list[Pose]:
        time.sleep(ACTION_SECONDS * len(actions))
        return [(pose[0], pose[1], pose[2] + index + 1, pose[3]) for index in range(len(actions))]

    def render_frames(self, poses: Sequence[Pose]) -> np.ndarray:
        time.sleep(RENDER_SECONDS * len(poses))
        return np.zeros((len(poses), 1, 1, 3), np.uint8)

    def compute_geodesic_distances(self, positions: Sequence[Point], goals: Sequence[Point]) -> list[float]:
        time.sleep(DISTANCE_SECONDS * len(positions))
        return [abs(position[2] - goals[0][2]) for position in positions]


def wait_for_workers(barrier_directory: Path, worker_id: int, worker_count: int) -> None:
    """Return once all workers have called this, so that the time to start processes is not measured."""
    (barrier_directory / str(worker_id)).touch()
    while len(list(barrier_directory.iterdir())) < worker_count:
        time.sleep(0.02)


def build_tasks(episodes_path: Path | None, seed: int) -> list[EpisodeTask]:
    """Return tasks with the scenes and action counts of the VLN-CE file `episodes_path`.

    Without a file, they are sampled from `R2R_VAL_UNSEEN_SCENES` with `seed`.
    """
    rng = random.Random(seed)
    counts = _read_action_counts(episodes_path) if episodes_path else _sample_action_counts(rng)
    episodes = [(scene, count) for scene, scene_counts in counts.items() for count in scene_counts]
    non_stopping_indices = set(rng.sample(range(len(episodes)), round(STEP_LIMIT_FRACTION * len(episodes))))
    tasks = []
    for index, (scene, count) in enumerate(episodes):
        instruction = str(MAX_STEPS + 1 if index in non_stopping_indices else count)
        start = (float(index), 0.0, 0.0, 0.0)
        goal = (float(index), 0.0, float(count))
        episode = Episode(str(index), scene, instruction, start, (goal,), ())
        tasks.append(EpisodeTask("benchmark", episode, Path(scene)))
    return tasks


def _sample_action_counts(rng: random.Random) -> dict[str, list[int]]:
    counts = {}
    for index, (episode_count, mean, std) in enumerate(R2R_VAL_UNSEEN_SCENES):
        paths = [max(round(rng.gauss(mean, std)), 1) for _ in range(episode_count // INSTRUCTIONS_PER_PATH)]
        counts[f"scene-{index}.glb"] = [count for count in paths for _ in range(INSTRUCTIONS_PER_PATH)]
    return counts


def _read_action_counts(episodes_path: Path) -> dict[str, list[int]]:
    ground_truths = dict(stream_ground_truth(get_ground_truth_path(episodes_path)))
    counts = collections.defaultdict(list)
    for episode in read_episodes(episodes_path):
        counts[episode.scene].append(len(ground_truths[episode.id]["actions"]))
    return counts
