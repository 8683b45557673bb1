"""Collects an update's groups on all ranks, replacing those whose rewards are all equal."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import distributed

from model.agent import Agent
from navigation.simulators import Simulator
from pipelines.rl.episode_sampler import EpisodeSampler
from pipelines.rl.groups import Group, roll_out_groups
from pipelines.rl.reward_terms import RewardTerm
from pipelines.rl.spec import RlSpec
from pipelines.train.process_group import gather_objects


class Collection(NamedTuple):
    """The groups that an update trains on."""

    local_groups: dict[int, Group]
    """Those that this rank rolled out, by index."""
    turn_counts: dict[int, int]
    """The number of turns in the rollouts of each group of any rank, by ascending index."""
    metrics: dict[str, float]
    """Statistics of all rollouts, including those of the groups that were dropped."""


class GroupCollector:
    """Which groups an update trains on depends on neither the number of ranks nor their speed."""

    def __init__(self, spec: RlSpec, terms: Sequence[RewardTerm]) -> None:
        self._stage = spec.stage
        self._terms = terms
        self._sampler = EpisodeSampler(
            spec.tasks, spec.seed, spec.stage.episodes_per_scene, spec.stage.group_size
        )

    def collect_groups(self, step: int, agent: Agent, simulators: Sequence[Simulator]) -> Collection:
        """Roll out until there are `groups` with unequal rewards, or `oversampling` allows no more.

        All ranks must call this together.
        """
        stage = self._stage
        max_count = math.floor(stage.oversampling * stage.groups)
        drawn_count = 0
        local_groups: dict[int, Group] = {}
        turn_counts: dict[int, int] = {}
        sums: Any = collections.Counter()
        while len(turn_counts) < stage.groups and drawn_count < max_count:
            draws_per_group = max(drawn_count, 1) / max(len(turn_counts), 1)
            count = math.ceil((stage.groups - len(turn_counts)) * draws_per_group)
            indices = range(drawn_count, min(drawn_count + count, max_count))
            drawn_count = indices.stop
            tasks = [self._sampler.build_group(step, index) for index in _select_shard(indices)]
            local_sums: Any = collections.Counter()
            for group in roll_out_groups(tasks, agent, simulators, stage, self._terms):
                local_sums.update(_sum_statistics(group))
                if group.advantages:
                    local_groups[group.index] = group
            local_counts = {index: group.turn_count for index, group in local_groups.items()}
            for rank_counts, rank_sums in gather_objects((local_counts, local_sums)):
                turn_counts |= rank_counts
                sums.update(rank_sums)
        turn_counts = dict(sorted(turn_counts.items())[: stage.groups])
        local_groups = {index: local_groups[index] for index in turn_counts if index in local_groups}
        metrics = _average_statistics(sums) | {
            "groups": len(turn_counts),
            "failed_groups": drawn_count - sums["groups"],
        }
        return Collection(local_groups, turn_counts, metrics)


def _select_shard(indices: range) -> range:
    """A rank's part is contiguous, so that it loads few scenes."""
    rank = distributed.get_rank()
    world_size = distributed.get_world_size()
    return indices[rank * len(indices) // world_size : (rank + 1) * len(indices) // world_size]


def _sum_statistics(group: Group) -> dict[str, float]:
    states = [state for trace in group.traces for state in trace.states]
    return {
        "groups": 1,
        "dropped_groups": group.advantages is None,
        "rollouts": len(group.traces),
        "turns": len(states),
        "distinct_turns": len(set(states)),
        "entropy": sum(state.entropy for state in states),
        "sr": sum(result.success for result in group.results),
        "reward": sum(group.rewards),
        **{f"reward_{name}": sum(values) for name, values in group.term_values.items()},
    }


def _average_statistics(sums: dict[str, float]) -> dict[str, float]:
    rollout_count = sums["rollouts"]
    if not rollout_count:
        return {"rollouts": 0}
    rollout_names = ["sr", "turns", *(name for name in sums if name.startswith("reward"))]
    return {name: sums[name] / rollout_count for name in rollout_names} | {
        "rollouts": rollout_count,
        "entropy": sums["entropy"] / sums["turns"],
        "dropped_group_share": sums["dropped_groups"] / sums["groups"],
        "shared_turn_share": 1 - sums["distinct_turns"] / sums["turns"],
    }
