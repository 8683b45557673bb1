"""The state of one episode's rollout: which chunk is executed at each turn, and when the episode ends."""

import itertools
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np

from navigation.alignment import align_to_floor
from navigation.expert import Expert, ExpertSettings
from navigation.geometry import Point, Pose
from navigation.simulators import Simulator
from pipelines.config.stages.evaluation import Lighting
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rollout.lighting import apply_lighting
from prospect.actions import Action, Chunk
from prospect.images import ImageFormat
from prospect.settings import derive_seed

Outcome = Literal["stopped", "step_limit", "planner_failure", "simulator_failure"]


@dataclass(frozen=True)
class RolloutConfig:
    """The settings that all episodes of a stage are rolled out with."""

    max_steps: int
    expert: ExpertSettings | None = None
    """If set, the expert labels every turn. If None, the distances to the goal are measured instead."""
    expert_share: float = 0.0
    """The probability that the expert's chunk is executed at the first turn."""
    expert_share_growth: float = 0.0
    """The increase of that probability at each turn."""
    frames: ImageFormat | None = None
    """The format in which frames are stored. None stores no frames."""
    blind: bool = False
    lighting: Lighting = "day"
    seed: int = 0
    endpoints_only: bool = False
    """Whether `distances` has only those of the first and the last pose."""


class EpisodeRollout:
    """The poses, chunks, labels and frames of `task`. Call `advance` until `outcome` is set."""

    def __init__(self, task: EpisodeTask, simulator: Simulator, config: RolloutConfig) -> None:
        self.task = task
        self.poses: list[Pose] = [task.episode.start]
        """The start, then the pose after each action."""
        self.executed: list[Chunk] = []
        self.labels: list[Chunk] = []
        self.proposals: list[Chunk | None] = []
        """The policy's chunk at each labelled turn, or None if there is no policy."""
        self.frames: list[bytes] = []
        """The encoded frame of each turn, and then the frame that follows the last chunk."""
        self.distances: list[float] = []
        """The geodesic distance from each pose to the goal. Set at the end, if there is no expert."""
        self.frame_distances: list[float] = []
        """That distance at each frame that is stored. Set at the end, if there is an expert."""
        self.aligned_positions: list[Point] = []
        """The positions that `distances` were measured from, at the height of the simulator's floor."""
        self.aligned_locations: tuple[Point, ...] = ()
        """The episode's nDTW reference on the same floor."""
        self.logits: list[np.ndarray] = []
        """The policy's logits at each turn, as [chunk length, actions]. Empty if there is an expert."""
        self.is_expert_turn: list[bool] = []
        """For each labelled turn, whether the expert's chunk was executed."""
        self.demonstration_turn_count: int | None = None
        """The turn count of the expert's own rollout. Set when a DAgger policy reaches the step limit."""
        self.outcome: Outcome | None = None
        self.failure: str | None = None
        """The simulator's error message, if `outcome` is `simulator_failure`."""
        self.simulator = simulator
        """Between turns, it may be replaced by another that has loaded the same scene."""
        self._config = config
        self._expert: Expert | None = None
        self._rng = random.Random(derive_seed(config.seed, task.key))

    @property
    def expert_turns(self) -> int:
        """The number of turns at which the expert's chunk was executed."""
        return sum(self.is_expert_turn)

    def build_observation(self, view: np.ndarray) -> np.ndarray:
        """Return the policy's input for `view`, the frame at the last pose. Both are [height, width, 3]."""
        config = self._config
        if config.blind:
            return np.zeros_like(view)
        return apply_lighting(view, config.lighting, config.seed, self.task.episode.id, len(self.poses) - 1)

    def mark_failed(self, error: Exception) -> None:
        """End the episode as a simulator failure with the message of `error`, and discard its frames."""
        self.outcome = "simulator_failure"
        self.failure = str(error)
        self.frames = []
        self.frame_distances = []

    def advance(self, proposal: Chunk | None) -> None:
        """Execute one turn. `proposal` is the policy's chunk, or None if there is no policy."""
        if self._config.expert:
            self._expert = self._expert or Expert.start(
                self.simulator, self.task.episode, self._config.expert
            )
            self._expert.simulator = self.simulator
        chunk = self._select_dagger_chunk(self._expert, proposal) if self._expert else proposal
        if chunk is None:
            self.outcome = "planner_failure"
            return
        chunk = chunk[: self._config.max_steps + 1 - len(self.poses)]
        poses = self.simulator.apply_actions(self.poses[-1], chunk)
        self.poses += poses
        self.executed.append(chunk)
        if Action.STOP in chunk:
            self.outcome = "stopped"
        elif len(self.poses) > self._config.max_steps:
            self.outcome = "step_limit"
        if self._expert:
            self._expert.advance(poses)
            if self.outcome == "step_limit" and proposal is not None:
                self.demonstration_turn_count = self._expert.get_demonstration().turn_count
            if self.outcome:
                self._measure_frame_distances()
        elif self.outcome and self.task.episode.goals:
            self._measure_distances()

    def _measure_distances(self) -> None:
        raw_positions = [pose[:3] for pose in self.poses]
        episode, positions = align_to_floor(self.simulator, self.task.episode, raw_positions)
        measured_positions = [positions[0], positions[-1]] if self._config.endpoints_only else positions
        self.distances = self.simulator.compute_geodesic_distances(measured_positions, episode.goals)
        self.aligned_positions = positions
        self.aligned_locations = episode.locations

    def _measure_frame_distances(self) -> None:
        chunk_lengths = map(len, self.executed[: self.demonstration_turn_count])
        raw_positions = [self.poses[index][:3] for index in itertools.accumulate(chunk_lengths, initial=0)]
        episode, positions = align_to_floor(self.simulator, self.task.episode, raw_positions)
        self.frame_distances = self.simulator.compute_geodesic_distances(positions, episode.goals)

    def _select_dagger_chunk(self, expert: Expert, proposal: Chunk | None) -> Chunk | None:
        """Label this turn, and return the chunk to execute, or None if the planner finds no route.

        Only the expert ever ends an episode: a `proposal` that contains STOP is replaced by the label.
        """
        label = expert.plan_chunk(self.poses[-1])
        if label is None:
            return None
        expert_probability = self._config.expert_share + self._config.expert_share_growth * len(self.labels)
        self.labels.append(label)
        self.proposals.append(proposal)
        if self._rng.random() < expert_probability or proposal is None or Action.STOP in proposal + label:
            self.is_expert_turn.append(True)
            return label
        self.is_expert_turn.append(False)
        return proposal
