"""The `demonstrations` and `dagger` stages."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.lazy import chain_lazily
from pipelines.config.stages.rollout import Dagger, Demonstrations
from pipelines.core.episode_datasets import EpisodeDataset
from pipelines.core.job import Job
from pipelines.core.progress import Progress
from pipelines.core.sharding import StopCondition
from pipelines.dagger import trajectories
from pipelines.dagger.agreement import format_agreement, measure_agreement
from pipelines.data.frame_datasets import DatasetSize
from pipelines.rollout import worker
from pipelines.rollout.episode import RolloutConfig
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.settings import derive_seed


class DemonstrationsJob(Job):
    """Rolls out the expert on the stage's `episodes`, and stores the trajectories with their frames."""

    PRODUCT = "trajectories"
    stage: Demonstrations
    _datasets: list[EpisodeDataset]
    _simulator_name: str
    _rollout_config: RolloutConfig

    def resolve_inputs(self) -> None:
        stage = self.stage
        if len(set(stage.episodes)) < len(stage.episodes):
            raise InputError("`episodes` names the same episodes twice. Remove the duplicate.")
        if stage.expert.recovery_radius and not isinstance(stage, Dagger):
            raise InputError("`expert.recovery_radius` applies only to a `dagger` stage. Remove it.")
        self.embodiment = self._get_embodiment()
        self._datasets = [
            EpisodeDataset.from_name(self.context, name, embodiments=[self.embodiment])
            for name in stage.episodes
        ]
        self._simulator_name = self.context.simulator
        self._rollout_config = RolloutConfig(stage.max_steps, stage.expert, frames=stage.frames)

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        return {
            "version": trajectories.VERSION,
            "episodes": [dataset.compute_checksum() for dataset in self._datasets],
            "simulator": self._simulator_name,
            "embodiment": self.embodiment.get_fingerprint_fields(),
        }

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        tasks = chain_lazily([dataset.tasks for dataset in self._datasets])
        worker_config = worker.RolloutWorkerConfig(
            self.stage,
            self._rollout_config,
            self.context.recipe.simulator,
            self.embodiment,
            self._get_policy_checkpoint(),
            functools.partial(trajectories.store_trajectories, output_directory),
            len(tasks),
        )
        shuffled_tasks = worker.shuffle_tasks(tasks, self._rollout_config.seed)
        stop_condition = _add_failure_limits(self._build_budget_condition(), len(tasks), output_directory)
        shards = worker.run_rollouts(
            worker_config, shuffled_tasks, output_directory, pool, progress, stop_condition
        )
        return {
            **trajectories.finalize_trajectories(output_directory, shards),
            "simulator": self._simulator_name,
        }

    def format_summary(self, result: dict[str, Any]) -> str:
        control = "{expert_share:.0%} of turns by the expert, on {simulator}".format(**result)
        return f"{trajectories.format_trajectory_summary(result)}, {control}"

    def estimate_size(self) -> DatasetSize:
        return sum((dataset.expected_size for dataset in self._datasets), DatasetSize())

    def _get_embodiment(self) -> Embodiment:
        return self.context.recipe.embodiment

    def _get_policy_checkpoint(self) -> Path | None:
        return None

    def _build_budget_condition(self) -> StopCondition | None:
        return None


class DaggerJob(DemonstrationsJob):
    """Rolls out the policy of `checkpoint`, with the expert's label at each turn, up to `budget` windows."""

    SOURCES = worker.SOURCES
    stage: Dagger

    def resolve_inputs(self) -> None:
        self.card = self.context.get_card(self.stage.checkpoint)
        super().resolve_inputs()
        self._rollout_config = dataclasses.replace(
            self._rollout_config,
            expert_share=self.stage.get_expert_share(),
            expert_share_growth=self.stage.expert_share_growth,
            # The stage's name is part of the seed, so that each round samples different episodes.
            seed=derive_seed(self.context.recipe.seed, self.name),
        )

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        checkpoint_hash = self.context.hash_checkpoint(self.stage.checkpoint)
        return super().get_fingerprint_inputs() | {
            "version": trajectories.DAGGER_VERSION,
            "checkpoint": checkpoint_hash,
            "seed": self._rollout_config.seed,
        }

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        result = super().write_output(output_directory, pool, progress)
        # The policy never ends an episode, and a count named `stopped` would read as its successes.
        outcomes = {
            "stopped_by_expert" if outcome == "stopped" else outcome: count
            for outcome, count in result["outcomes"].items()
        }
        agreement = measure_agreement(output_directory / trajectories.TABLE_FILE)
        return result | {"outcomes": outcomes, "policy": agreement}

    def format_summary(self, result: dict[str, Any]) -> str:
        parts = [super().format_summary(result)]
        if result.get("policy"):
            parts.append(format_agreement(result["policy"]))
        return "; ".join([*parts, "only the expert stops, so success is not measured"])

    def estimate_size(self) -> DatasetSize:
        full_size = super().estimate_size()
        turn_counts = np.random.default_rng(0).permutation(full_size.lengths)
        turn_counts = turn_counts[: self._count_episodes_in_budget(turn_counts)]
        frame_count = int(turn_counts.sum()) + len(turn_counts)
        return DatasetSize(turn_counts.tolist(), frame_count, full_size.max_text_length)

    def _get_embodiment(self) -> Embodiment:
        return self.card.embodiment

    def _get_policy_checkpoint(self) -> Path | None:
        if self._rollout_config.expert_share < 1:
            return self.context.get_checkpoint_directory(self.stage.checkpoint)
        return None

    def _build_budget_condition(self) -> StopCondition:
        window_count = 0

        def truncate_at_budget(table: pa.Table) -> pa.Table | None:
            nonlocal window_count
            turn_counts = table["turns"].to_numpy() * table["usable"].to_numpy()
            episode_count = self._count_episodes_in_budget(turn_counts, window_count)
            window_count += self.card.model.count_windows(turn_counts).sum()
            return table.slice(0, episode_count) if episode_count <= len(table) else None

        return truncate_at_budget

    def _count_episodes_in_budget(self, turn_counts: np.ndarray, initial_window_count: int = 0) -> int:
        """Return the episode count that reaches `budget`, or `len(turn_counts) + 1` if none does."""
        window_counts = initial_window_count + np.cumsum(self.card.model.count_windows(turn_counts))
        return int(np.searchsorted(window_counts, self.stage.budget or math.inf)) + 1


def _add_failure_limits(
    budget: StopCondition | None, episode_count: int, output_directory: Path
) -> StopCondition:
    """Wrap `budget` in a stop condition that raises as soon as the shards so far exceed a failure limit."""
    failures = trajectories.FailureCounter(output_directory)

    def check_shard(table: pa.Table) -> pa.Table | None:
        last_rows = budget(table) if budget else None
        failures.add_rows(table if last_rows is None else last_rows)
        failures.check_limits(episode_count)
        return last_rows

    return check_shard
