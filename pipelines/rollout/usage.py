"""The throughput of a stage's agents."""

from collections.abc import Collection
from typing import NamedTuple


class AgentUsage(NamedTuple):
    """One worker's totals so far. The times are Unix times."""

    worker_id: str
    start_time: float
    """When the worker had loaded and warmed up its agent, and started its simulators."""
    end_time: float
    turn_count: int
    agent_seconds: float
    """The time spent in `Agent.step`."""


def summarize_usage(usages: Collection[AgentUsage]) -> dict[str, float]:
    """Return throughput metrics from each worker's latest usage, or an empty dict if no agent ran.

    A worker's time runs from its `start_time` to the end of the stage, so it includes idle time at the end.
    """
    chronological_usages = sorted(usages, key=lambda usage: usage.end_time)
    latest_usages = {usage.worker_id: usage for usage in chronological_usages}.values()
    turn_count = sum(usage.turn_count for usage in latest_usages)
    if not turn_count:
        return {}
    end_time = max(usage.end_time for usage in latest_usages)
    worker_seconds = [end_time - usage.start_time for usage in latest_usages]
    return {
        "rollout_seconds": max(worker_seconds),
        "turns_per_second": turn_count / max(worker_seconds),
        "agent_busy_fraction": sum(usage.agent_seconds for usage in latest_usages) / sum(worker_seconds),
    }
