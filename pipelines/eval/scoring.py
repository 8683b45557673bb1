"""Scores rollouts into an evaluation's table, which has one row per episode."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from navigation.alignment import has_foreign_heights
from navigation.metrics import compute_episode_metrics, count_collisions
from pipelines.config.stages.evaluation import EvalProtocolConfig
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.results import METRICS
from pipelines.rollout import rows
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import Action
from prospect.embodiment import Embodiment

SCORING_VERSION = 2
SCHEMA = pa.schema(
    {
        **rows.COLUMNS,
        "language": pa.string(),
        "instruction_id": pa.string(),
        **dict.fromkeys(("goals", "reference_path"), pa.list_(pa.list_(pa.float64(), 3))),
        **dict.fromkeys(METRICS, pa.float64()),
        "collisions": pa.int32(),
        "actions": pa.list_(pa.int8()),
        "distances": pa.list_(pa.float64()),
        "probabilities": pa.list_(pa.list_(pa.float32(), len(Action))),
    }
)


def get_scoring_inputs(
    simulator_name: str, embodiment: Embodiment, tasks: Iterable[EpisodeTask]
) -> dict[str, int]:
    """Return fingerprint inputs that separate an evaluation from version 1 if its scores may differ.

    Version 1 did not align episodes to the floor, and recorded habitat-sim 0.3.4 as 0.3.3, whose motion
    without sliding differs. It stored no version, so evaluations that neither affects get no input.
    """
    is_ambiguous = simulator_name == "habitat-sim 0.3.3" and not embodiment.sliding
    if is_ambiguous or has_foreign_heights(simulator_name, (task.episode for task in tasks)):
        return {"scoring_version": SCORING_VERSION}
    return {}


def score_rollouts(
    stage: EvalProtocolConfig, step_length: float, rollouts: Iterable[EpisodeRollout]
) -> pa.Table:
    """Return a table with `SCHEMA` and one row per rollout. `step_length` is the forward step in metres.

    The metrics are null for an episode that has no goal, or on which the simulator failed repeatedly.
    """
    return pa.Table.from_pylist([_score_rollout(stage, step_length, rollout) for rollout in rollouts], SCHEMA)


def _score_rollout(stage: EvalProtocolConfig, step_length: float, rollout: EpisodeRollout) -> dict[str, Any]:
    episode = rollout.task.episode
    positions = rollout.aligned_positions or [pose[:3] for pose in rollout.poses]
    actions = [action for chunk in rollout.executed for action in chunk]
    collisions = count_collisions(positions, actions, step_length)
    # A policy that gave logits at only some turns has no probabilities, since they would be misaligned.
    turn_logits = rollout.logits if len(rollout.logits) >= len(rollout.executed) else []
    logits = np.concatenate([np.empty((0, len(Action))), *turn_logits])[: len(actions)]
    row = rows.build_row(rollout) | {
        "language": episode.language,
        "instruction_id": episode.instruction_id,
        "goals": episode.goals,
        "reference_path": episode.reference_path,
        "collisions": collisions,
        "actions": actions,
        "distances": rollout.distances,
        "probabilities": np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).tolist(),
    }
    if not rollout.distances:
        return row
    stopped = rollout.outcome == "stopped" and not (stage.collisions_fail and collisions)
    metrics = compute_episode_metrics(
        positions, rollout.distances, stopped, rollout.aligned_locations, stage.success_distance
    )
    return {**row, **metrics}
