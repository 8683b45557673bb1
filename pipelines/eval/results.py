"""Evaluation results, from this project or an external one: per-episode outcomes and their conditions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from navigation.geometry import Point
from navigation.metrics import Metrics, average_metrics
from pipelines.eval.overlap import Overlap, OverlapCounts

METRICS = tuple(Metrics.__annotations__)
STUCK_ACTION_COUNT = 40
STUCK_RANGE_METRES = 0.5
WRONG_WAY_METRES = 1.0
EPISODE_KINDS = {
    "success": "stopped within the success distance",
    "partial success": "succeeded in some trials of an external result",
    "stopped early": "stopped on the way, before it was ever that close",
    "wrong way": f"was never that close, and stopped over {WRONG_WAY_METRES:g} m past its nearest approach",
    "overshot": "was that close, but stopped elsewhere",
    "never stopped": "reached the step limit",
    "stuck": f"reached the step limit, the last {STUCK_ACTION_COUNT} of them within {STUCK_RANGE_METRES:g} m",
    "collided": "collided, and `collisions_fail` is set",
    "unreachable": "no route leads to the goal",
    "unexplained": "the external result has too little data to classify it",
    "no goal": "the episode has no goal, as in a test split",
}
"""The description of each way in which an episode can end."""


@dataclass
class EpisodeResult:
    """One episode of a result. A field that the result does not record is None or empty."""

    id: str
    metrics: Mapping[str, float | None]
    steps: int | None = None
    scene: str | None = None
    language: str | None = None
    instruction: str | None = None
    instruction_id: str | None = None
    start: Sequence[float] | None = None
    goals: Sequence[Point] | None = None
    reference_path: Sequence[Point] | None = None
    outcome: str | None = None
    collisions: int | None = None
    actions: np.ndarray = field(default_factory=lambda: np.empty(0))
    poses: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    """[steps + 1, 4]: x, y, z and yaw at the start and after each action."""
    distances: np.ndarray = field(default_factory=lambda: np.empty(0))
    probabilities: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    """[steps, 4]: the probability of each action at each step."""
    is_distance_unknown: bool = False
    """Whether NE is None because an external result omits it, not because the goal is unreachable."""

    @property
    def location(self) -> str | None:
        """The scene's short name, such as `SCAN` for `mp3d/SCAN/SCAN.glb`."""
        if not self.scene:
            return self.scene
        *parents, name = self.scene.removesuffix(".glb").split("/")
        return name if parents[-1:] == [name] else "/".join([*parents, name])


@dataclass
class EvalResult:
    """The results of one policy on one set of episodes."""

    name: str
    episodes: list[EpisodeResult]
    """Each episode once, without those that are missing."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """The settings and checksums that determined it. Empty for an external result."""
    complete: bool | None = True
    """Whether no episode is missing, or None if an external result does not record that."""
    missing: int | None = 0
    failures: list[dict[str, str]] = field(default_factory=list)
    """The `episode_id` and `failure` of each episode that is missing because the simulator failed."""
    scenes: dict[str, Path] = field(default_factory=dict)
    """The file of each scene, where it is known."""
    notes: list[str] = field(default_factory=list)
    overlap: Overlap = field(default_factory=Overlap)
    missing_trial_count: int = 0
    """Number of missing trials in an external result that runs each episode several times."""
    is_out_of_date: bool = False
    """Whether its root's `summary.json` lists its stage under `out_of_date`."""
    directory: Path | None = None
    """The evaluation's directory. None for an external result."""
    checkpoint_directory: Path | None = None
    """Where the evaluated checkpoint was, if the evaluation recorded that."""

    @property
    def label(self) -> str:
        """The name to show, which marks a result that is incomplete or out of date."""
        qualifiers = []
        if self.complete is False:
            qualifiers.append(f"incomplete: {self.missing:,} missing" if self.missing else "incomplete")
        if self.is_out_of_date:
            qualifiers.append("out of date")
        return f"{self.name} ({', '.join(qualifiers)})" if qualifiers else self.name

    @property
    def is_shuffled(self) -> bool:
        """Whether its episodes had each other's instructions."""
        return self.conditions.get("control") == "shuffled"

    def compute_metrics(self) -> dict[str, Any]:
        """Return the metrics object.

        `unreachable`, `unknown_distance`, `missing` and `selection_overlap` are omitted if zero.
        """
        unmeasured_count = sum(
            episode.metrics["ne"] is None and episode.metrics["sr"] is not None for episode in self.episodes
        )
        unknown_count = sum(episode.is_distance_unknown for episode in self.episodes)
        counts = {
            "unreachable": unmeasured_count - unknown_count,
            "unknown_distance": unknown_count,
            "missing": self.missing,
            "selection_overlap": len({episode.id for episode in self.episodes} & set(self.overlap.selection)),
        }
        return {
            "episodes": len(self.episodes),
            "simulator": self.conditions.get("simulator"),
            **average_metrics(episode.metrics for episode in self.episodes),
            **{name: count for name, count in counts.items() if count},
            "training_overlap": self.count_overlap(),
        }

    def count_overlap(self, episodes: Sequence[EpisodeResult] | None = None) -> OverlapCounts:
        """Count the episodes and scenes in `episodes` (by default, all) that were in the training data."""
        return self.overlap.count_overlap(
            [(episode.id, episode.scene) for episode in episodes or self.episodes]
        )

    def classify_episode(self, episode: EpisodeResult) -> str:
        """Return the key of `EPISODE_KINDS` that describes how `episode` ended."""
        navigation_error, success, was_close = (episode.metrics[name] for name in ("ne", "sr", "osr"))
        if success is None:
            return "no goal"
        if success:
            return "success" if success == 1 else "partial success"
        if navigation_error is None:
            return "unexplained" if episode.is_distance_unknown else "unreachable"
        if episode.outcome is None:  # An external result. Assume the benchmarks' limits of 3 m and 500 steps.
            if navigation_error < 3 or (episode.steps or 0) >= 500:
                return "never stopped"
            return "overshot" if was_close else "unexplained"
        if episode.collisions and self.conditions.get("collisions_fail"):
            return "collided"
        if episode.outcome == "step_limit":
            last_positions = episode.poses[-1 - STUCK_ACTION_COUNT :, :3]
            return (
                "stuck"
                if math.hypot(*np.ptp(last_positions, axis=0)) < STUCK_RANGE_METRES
                else "never stopped"
            )
        if was_close:
            return "overshot"
        return (
            "wrong way" if navigation_error > episode.distances.min() + WRONG_WAY_METRES else "stopped early"
        )
