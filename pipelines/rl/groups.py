"""Rolls out groups on one rank, and scores them."""

import collections
import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from model.agent import Agent
from navigation.simulators import Simulator
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.rl.controller import SamplingController, Trace
from pipelines.rl.episode_sampler import SampledTask
from pipelines.rl.reward_terms import RewardTerm, compute_advantages
from pipelines.rl.rewards import RolloutResult
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from pipelines.rollout.loop import RolloutLoop

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """The rollouts of one episode. Each list is ordered by rollout index."""

    index: int
    instruction: str
    traces: list[Trace]
    results: list[RolloutResult]
    term_values: dict[str, list[float]]
    """The unweighted values of each reward term, by name."""
    rewards: list[float]
    advantages: list[float] | None
    """None if all rewards are equal."""

    @property
    def turn_count(self) -> int:
        """The number of turns, summed over the rollouts."""
        return sum(len(trace.states) for trace in self.traces)


def roll_out_groups(
    groups: Iterable[Sequence[SampledTask]],
    agent: Agent,
    simulators: Sequence[Simulator],
    stage: ReinforcementLearning,
    terms: Sequence[RewardTerm],
) -> Iterator[Group]:
    """Yield each of `groups` as it ends. One in which the simulator failed is logged and omitted."""
    pending = collections.deque(groups)
    group_sizes = {tasks[0].group_index: len(tasks) for tasks in pending}
    ended: dict[int, list[EpisodeRollout]] = collections.defaultdict(list)
    controller = SamplingController(agent, stage.temperature)
    config = RolloutConfig(stage.max_steps, endpoints_only=True)
    # The loop has capacity for all that is queued, so it starts a group's rollouts in the same step.
    capacity = max(stage.batch, stage.group_size)
    with contextlib.closing(RolloutLoop(simulators, controller, config, capacity)) as loop:
        while pending or loop:
            while pending and len(loop) + len(pending[0]) <= capacity:
                loop.add_tasks(pending.popleft())
            for rollout in loop.step():
                index = cast("SampledTask", rollout.task).group_index
                ended[index].append(rollout)
                if len(ended[index]) < group_sizes[index]:
                    continue
                rollouts = sorted(ended.pop(index), key=_get_rollout_index)
                traces = [controller.traces.pop(member, Trace()) for member in rollouts]
                failure = next((member.failure for member in rollouts if member.failure is not None), None)
                if failure is None:
                    results = [build_result(member, stage.success_distance) for member in rollouts]
                    yield score_group(index, traces, results, terms, stage.standardize_advantages)
                else:
                    logger.warning("Episode %s is replaced: %s", rollout.task.episode.id, failure)


def build_result(rollout: EpisodeRollout, success_distance: float) -> RolloutResult:
    """Return what a reward may read of `rollout`, which has ended without a failure."""
    return RolloutResult(
        episode=rollout.task.episode,
        actions=[action for chunk in rollout.executed for action in chunk],
        positions=rollout.aligned_positions,
        reference=rollout.aligned_locations,
        initial_distance=rollout.distances[0],
        final_distance=rollout.distances[-1],
        is_stopped=rollout.outcome == "stopped",
        success_distance=success_distance,
    )


def score_group(
    index: int,
    traces: list[Trace],
    results: list[RolloutResult],
    terms: Sequence[RewardTerm],
    standardize: bool,
) -> Group:
    """Return the group of `traces`, with the rewards of their `results`."""
    values = {term.name: [term.compute_value(result) for result in results] for term in terms}
    rewards = [
        sum(term.weight * values[term.name][rollout_index] for term in terms)
        for rollout_index in range(len(results))
    ]
    advantages = compute_advantages(rewards, standardize)
    return Group(index, results[0].episode.instruction, traces, results, values, rewards, advantages)


def _get_rollout_index(rollout: EpisodeRollout) -> int:
    return cast("SampledTask", rollout.task).rollout_index
