"""Stored trajectories: a table with a row for each, beside a store of their frames."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from infra.storage.lazy import LazySequence
from pipelines.data import frame_datasets
from pipelines.rollout import rows
from pipelines.rollout.episode import EpisodeRollout
from prospect.errors import ProspectError

VERSION = 1
"""Changes whenever the same episodes would be recorded differently. A golden test holds it."""
DAGGER_VERSION = VERSION + 1
"""The version of DAgger's trajectories, which have changed once more than demonstrations."""
TABLE_FILE = frame_datasets.TRAJECTORIES_FILE

SCHEMA = pa.schema(
    {
        **rows.COLUMNS,
        "usable": pa.bool_(),
        "turns": pa.int32(),
        "expert_turns": pa.int32(),
        "executed": pa.list_(pa.list_(pa.int8())),
        "expert": pa.list_(pa.list_(pa.int8())),
        "frames": pa.string(),
        "proposed": pa.list_(pa.list_(pa.int8())),
        "is_expert_turn": pa.list_(pa.bool_()),
        "goal_distances": pa.list_(pa.float32()),
    }
)
"""The tables and shards of releases up to 0.5.0 lack the columns after `frames`."""


def store_trajectories(output_directory: Path, rollouts: Iterable[EpisodeRollout]) -> pa.Table:
    """Store the frames of `rollouts` in `output_directory`, and return their rows in `SCHEMA`."""
    return frame_datasets.store_rows(output_directory, SCHEMA, map(_build_trajectory, rollouts))


def _build_trajectory(rollout: EpisodeRollout) -> tuple[dict[str, Any], list[bytes]]:
    """Return a rollout's row and frames. A demonstration is usable only if it reaches its goal.

    A policy that reaches the step limit has valid labels, but many times a demonstration's turns. Its rollout
    is truncated to the demonstration's length, which includes the turn at which it left the path.
    """
    executed = rollout.executed[: rollout.demonstration_turn_count]
    proposals = rollout.proposals[: rollout.demonstration_turn_count]
    is_expert_turn = rollout.is_expert_turn[: rollout.demonstration_turn_count]
    is_truncated = rollout.outcome == "step_limit" and bool(rollout.demonstration_turn_count)
    row = rows.build_row(rollout) | {
        "poses": rollout.poses[: 1 + sum(map(len, executed))],
        "usable": rollout.outcome == "stopped" or is_truncated,
        "turns": len(executed),
        "expert_turns": sum(is_expert_turn),
        "executed": executed,
        "expert": rollout.labels[: rollout.demonstration_turn_count],
        "proposed": proposals if any(proposals) else None,
        "is_expert_turn": is_expert_turn,
        "goal_distances": rollout.frame_distances or None,
    }
    return row, rollout.frames[: len(executed) + 1]


class FailureCounter:
    """The episodes that the simulator or the planner failed, in all of a stage's shards."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self.simulator_failures: list[dict[str, str]] = []
        self.planner_failures: list[dict[str, str]] = []
        """Only from episodes in which the expert alone acted. A policy may move to where no route exists."""

    def add_rows(self, table: pa.Table) -> None:
        """Record the failures among the rows of `table`."""
        self.simulator_failures += rows.list_failures(table)
        is_failure = pc.field("outcome") == "planner_failure"
        is_unassisted = pc.field("expert_turns") == pc.field("turns")
        failed = table.filter(is_failure & is_unassisted)
        self.planner_failures += failed.select(["dataset", "episode_id"]).to_pylist()

    def check_limits(self, episode_count: int) -> None:
        """Raise `ProspectError` if either kind of failure is too frequent for `episode_count` episodes."""
        rows.limit_stored_failures(self.simulator_failures, episode_count, self._output_directory)
        if len(self.planner_failures) > math.ceil(rows.MAX_FAILURE_FRACTION * episode_count):
            raise ProspectError(
                f"The planner found no route in more than {rows.MAX_FAILURE_FRACTION:.0%} of the "
                f"{episode_count:,} episodes: {rows.format_episode_ids(self.planner_failures)}. Check that "
                "the scenes are those of the episodes and that the embodiment fits through them, or remove "
                "these episodes."
            )


def finalize_trajectories(output_directory: Path, shards: Sequence[pa.Table]) -> dict[str, Any]:
    """Write `shards` as one table in `output_directory`, and return the stage's result.

    Raises `ProspectError` if a failure limit is exceeded or no trajectory is usable.
    """
    columns = ["dataset", "episode_id", "outcome", "failure", "usable", "turns", "expert_turns"]
    table = pa.concat_tables(shard.select(columns) for shard in shards)
    failures = FailureCounter(output_directory)
    failures.add_rows(table)
    failures.check_limits(len(table))
    usable_rows = table.filter(table["usable"])
    outcomes = dict(Counter(table["outcome"].to_pylist()))
    if not len(usable_rows):
        raise ProspectError(
            f"No trajectory reached its goal: {outcomes}. Check that the scenes are those of the episodes, "
            "and that `max_steps` is enough."
        )
    frame_datasets.finalize_table(output_directory / TABLE_FILE, LazySequence(_add_missing_columns, shards))
    turn_count = int(usable_rows["turns"].to_numpy().sum())
    expert_turn_count = int(usable_rows["expert_turns"].to_numpy().sum())
    return {
        "trajectories": len(table),
        "usable": len(usable_rows),
        "turns": turn_count,
        "expert_share": expert_turn_count / turn_count,
        "outcomes": outcomes,
        "simulator_failures": failures.simulator_failures,
        "planner_failures": failures.planner_failures,
    }


def _add_missing_columns(shard: pa.Table) -> pa.Table:
    """Return `shard` with nulls in the columns of `SCHEMA` that it lacks."""
    return pa.concat_tables([SCHEMA.empty_table(), shard], promote_options="default")


def format_trajectory_summary(result: dict[str, Any]) -> str:
    """Return a one-line summary of the `result` of `finalize_trajectories`."""
    failure_count = result["trajectories"] - result["usable"]
    line = "{usable:,} trajectories, {turns:,} turns".format(**result)
    if failure_count:
        line += f", {failure_count:,} more that failed"
    causes = {
        "simulator_failures": "the simulator kept failing on",
        "planner_failures": "the planner failed on",
    }
    details = [
        f"{cause} {rows.format_episode_ids(result[key])}" for key, cause in causes.items() if result.get(key)
    ]
    return f"{line} ({'; '.join(details)})" if details else line
