"""The columns that all tables of rollouts have, and the limit on simulator failures."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from infra.storage.tables import read_table
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.rollout.episode import EpisodeRollout
from prospect.errors import ProspectError

MAX_FAILURE_FRACTION = 0.02
"""The fraction of a stage's episodes, rounded up, that may fail before the stage fails."""
MAX_LISTED_IDS = 5
"""The number of episode ids that a message lists."""

COLUMNS = {
    "dataset": pa.string(),
    "episode_id": pa.string(),
    "scene": pa.string(),
    "instruction": pa.large_string(),
    "outcome": pa.string(),
    "failure": pa.string(),
    "poses": pa.list_(pa.list_(pa.float64(), 4)),
}


def build_row(rollout: EpisodeRollout) -> dict[str, Any]:
    """Return the value of each of `COLUMNS` for a rollout that has ended."""
    episode = rollout.task.episode
    return {
        "dataset": rollout.task.dataset,
        "episode_id": episode.id,
        "scene": episode.scene,
        "instruction": episode.instruction,
        "outcome": rollout.outcome,
        "failure": rollout.failure,
        "poses": rollout.poses,
    }


def list_failures(table: pa.Table) -> list[dict[str, str]]:
    """Return `dataset`, `episode_id` and the `failure` message of each simulator failure in `table`."""
    return table.select(["dataset", "episode_id", "failure"]).drop_null().to_pylist()


def format_episode_ids(failures: Sequence[dict[str, Any]]) -> str:
    """Return a phrase such as `episodes 1, 2, 3, 4, 5 and 7 more` for rows that have an `episode_id`."""
    episode_ids = [failure["episode_id"] for failure in failures]
    noun = "episodes" if len(episode_ids) > 1 else "episode"
    omitted_count = len(episode_ids) - MAX_LISTED_IDS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return f"{noun} {', '.join(episode_ids[:MAX_LISTED_IDS])}{suffix}"


def limit_failures(failures: Sequence[dict[str, Any]], episode_count: int) -> None:
    """Raise `ProspectError` if the simulator `failures` exceed the limit for `episode_count` episodes."""
    if len(failures) > math.ceil(MAX_FAILURE_FRACTION * episode_count):
        names = format_episode_ids(failures)
        raise ProspectError(
            f"The simulator kept failing on more than {MAX_FAILURE_FRACTION:.0%} of the episodes: "
            f"{names}.\n{failures[-1]['failure']}"
        )


def limit_stored_failures(
    failures: Sequence[dict[str, Any]], episode_count: int, output_directory: Path
) -> None:
    """Check the simulator `failures` of a stage's shards so far, and raise `ProspectError` over the limit.

    Before raising, deletes the shards in `output_directory` that have failures, so the next run retries them.
    """
    try:
        limit_failures(failures, episode_count)
    except ProspectError:
        for shard in (output_directory / SCRATCH_DIRECTORY).glob("*.parquet"):
            if list_failures(read_table(shard)):
                shard.unlink()
        raise
