"""Statistics of how a policy's proposals in DAgger compare with the expert's labels."""

from collections import Counter
from pathlib import Path
from typing import Any

from infra.storage.tables import read_table_batches
from pipelines.data.proposals import is_premature_stop
from prospect.actions import Action


def measure_agreement(table_path: Path) -> dict[str, Any] | None:
    """Return the statistics of the usable rows at `table_path` that have proposals, or None without any.

    `agreement`, `first_action_agreement` and `premature_stop_rate` are fractions of `turns`. The other values
    are counts.
    """
    counts = Counter[str]()
    for batch in read_table_batches(table_path, ["usable", "proposed", "expert"]):
        for row in batch.filter(batch["usable"]).drop_null().to_pylist():
            counts.update(_count_turns(row["proposed"], row["expert"]))
    if not counts:
        return None
    matching_chunk_count = counts.pop("matching_chunks")
    matching_action_count = counts.pop("matching_first_actions")
    return {
        "agreement": matching_chunk_count / counts["turns"],
        "first_action_agreement": matching_action_count / counts["turns"],
        "premature_stop_rate": counts["premature_stops"] / counts["turns"],
        **counts,
    }


def _count_turns(proposals: list[list[int]], labels: list[list[int]]) -> dict[str, int]:
    """Return one trajectory's part of each count."""
    turns = list(zip(proposals, labels, strict=True))
    premature_stop_count = sum(is_premature_stop(proposal, label) for proposal, label in turns)
    proposals_at_goal = [proposal for proposal, label in turns if Action.STOP in label]
    return {
        "trajectories": 1,
        "turns": len(turns),
        "matching_chunks": sum(proposal == label for proposal, label in turns),
        "matching_first_actions": sum(proposal[0] == label[0] for proposal, label in turns),
        "premature_stops": premature_stop_count,
        "trajectories_with_premature_stop": int(premature_stop_count > 0),
        "expert_stops": len(proposals_at_goal),
        "missed_stops": sum(Action.STOP not in proposal for proposal in proposals_at_goal),
    }


def format_agreement(statistics: dict[str, Any]) -> str:
    """Return the `statistics` from `measure_agreement` as a clause of the stage's terminal line."""
    return (
        "the policy agreed with the expert at {agreement:.0%} of turns, and proposed a premature STOP in "
        "{trajectories_with_premature_stop:,} of {trajectories:,} trajectories"
    ).format(**statistics)
