"""The `eval` stage, which evaluates one checkpoint or policy on one set of episodes."""

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import remove_directory, write_json
from pipelines.config.stages.base import Stage
from pipelines.config.stages.evaluation import Evaluate
from pipelines.config.stages.policies import STREAMVLN_PATH
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EpisodeDataset, EpisodeTask
from pipelines.core.job import Job
from pipelines.core.lineage import LineageResolver
from pipelines.core.outputs import SCRATCH_DIRECTORY, Output
from pipelines.core.progress import Progress
from pipelines.data.training_data import EpisodeKey, SceneKey, TrainingData
from pipelines.eval.overlap import Overlap, compute_overlap, format_overlap
from pipelines.eval.policy_source import PolicySource, resolve_policy
from pipelines.eval.protocol import build_rollout_config, swap_instructions
from pipelines.eval.scoring import SCHEMA, get_scoring_inputs, score_rollouts
from pipelines.eval.storage import (
    METADATA_FILE,
    PROBABILITIES_FILE,
    TABLE_FILE,
    EvalMetadata,
    read_rows,
    read_stored_result,
    write_rows,
)
from pipelines.rollout import rows, worker

logger = logging.getLogger(__name__)

POLICY_GAP = "a policy does not record its training data"
_SERVER_LOCK = threading.Lock()
"""The runs of a sweep evaluate on several threads, and must not share a server's sessions."""


class EvalJob(Job):
    """Rolls out a checkpoint or policy on a dataset, and stores one scored row per episode."""

    PRODUCT = "results"
    SOURCES = (
        *worker.SOURCES,
        "pipelines/eval/job.py",
        "pipelines/eval/policies/*.py",
        "pipelines/eval/policy_*.py",
        "pipelines/eval/protocol.py",
        "pipelines/eval/scoring.py",
        "pipelines/eval/server_policies.py",
    )
    stage: Evaluate
    dataset: EpisodeDataset
    policy: PolicySource | None
    """The stage's policy. If there is one, the job has no `card`."""
    _shared_dataset: EpisodeDataset | None
    _lineage: LineageResolver
    _simulator_name: str

    @classmethod
    def from_stage(
        cls,
        context: RunContext,
        name: str,
        stage: Stage,
        dataset: EpisodeDataset | None = None,
        lineage: LineageResolver | None = None,
        policy: PolicySource | None = None,
    ) -> Self:
        """Return a prepared job. Pass `dataset`, `lineage` and `policy` to share them between evaluations."""
        job = cls(context, name, stage)
        job.policy = policy
        job._shared_dataset = dataset
        job._lineage = lineage or LineageResolver(context)
        job.resolve_inputs()
        return job

    def resolve_inputs(self) -> None:
        context = self.context
        stage = self.stage
        if stage.policy and not self.policy:
            policy = resolve_policy(context, stage.policy, stage.policy_settings, stage.max_steps)
            self.policy = policy.bind_embodiment(context, stage.episodes)
        if self.policy:
            assert self.policy.embodiment
            self.embodiment = self.policy.embodiment
            if self.policy.is_scripted and self.resources.gpus is None:
                self.resources = self.resources.copy_with_overrides({"gpus": 0})
        else:
            self.card = context.get_card(self._checkpoint)
            self.embodiment = self.card.embodiment
        needs_goals = bool(self.policy and self.policy.needs_goals)
        self.dataset = self._shared_dataset or EpisodeDataset.from_name(
            context, stage.episodes, truth=True, goals=needs_goals, embodiments=[self.embodiment]
        )
        self._simulator_name = context.simulator

    def list_plugin_modules(self) -> list[str]:
        return self.policy.list_plugin_modules() if self.policy else self.card.model.list_plugin_modules()

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        is_random = self.stage.control == "shuffled" or self.stage.lighting != "day"
        agent_inputs: dict[str, Any]
        if self.policy:
            is_random |= self.policy.uses_seed
            agent_inputs = {"checkpoint": None, "policy_settings": self.policy.settings}
        else:
            checksum = self.context.hash_checkpoint(self._checkpoint)
            agent_inputs = {"checkpoint": checksum, "window": self.card.model.window}
        return {
            "episodes": self.dataset.compute_checksum(),
            **agent_inputs,
            "simulator": self._simulator_name,
            "embodiment": self.embodiment.get_fingerprint_fields(),
            "seed": self.context.recipe.seed if is_random else None,
            **get_scoring_inputs(self._simulator_name, self.embodiment, self.dataset.tasks),
        }

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        """Roll out the episodes that `output_directory` has no score for, and return the metrics object."""
        self.write_metadata(output_directory)
        tasks = self.dataset.tasks
        scored_table = _read_scored_rows(output_directory)
        if self.stage.control == "shuffled":
            tasks = swap_instructions(tasks, self.context.recipe.seed)
        scored_ids = set(scored_table["episode_id"].to_pylist())
        missing_tasks = [task for task in tasks if task.episode.id not in scored_ids]
        if missing_tasks:
            shards = self._run_rollouts(missing_tasks, output_directory, pool, progress)
            table = pa.concat_tables([scored_table, *shards])
            write_rows(output_directory, worker.order_rows(table, tasks))
            remove_directory(output_directory / SCRATCH_DIRECTORY)
        return read_stored_result(output_directory).compute_metrics()

    def write_metadata(self, directory: Path) -> None:
        """Write the evaluation's metadata, unless `directory` already holds it with the results."""
        if (directory / METADATA_FILE).is_file() and (directory / TABLE_FILE).is_file():
            return
        dataset = self.dataset
        root = self.context.root
        checkpoint = self.get_parent_checkpoint()
        metadata = EvalMetadata(
            episodes=len(dataset.tasks),
            conditions=get_conditions(self),
            root=list(directory.parents).index(root),
            scenes={name: str(file).removeprefix(f"{root}/") for name, file in dataset.scenes.items()},
            overlap=self._overlap,
            checkpoint=checkpoint and checkpoint.removeprefix(f"{root}/"),
        )
        write_json(directory / METADATA_FILE, metadata.model_dump())

    def is_output_complete(self, output: Output) -> bool:
        return "missing" not in output.manifest.result

    def format_summary(self, result: dict[str, Any]) -> str:
        return format_metrics(result)

    def list_announcements(self, output: Output) -> list[str]:
        if self.is_output_complete(output):
            return []
        return [format_incomplete_notice(self.name, output.directory)]

    @property
    def _checkpoint(self) -> str:
        assert self.stage.checkpoint is not None
        return self.stage.checkpoint

    @functools.cached_property
    def _overlap(self) -> Overlap:
        """The training overlap of the episodes with their original instructions, even under `control`."""
        if self.policy:
            training_data = TrainingData(gaps=[] if self.policy.is_scripted else [POLICY_GAP])
        else:
            directory = self.context.get_checkpoint_directory(self._checkpoint)
            training_data = self._lineage.resolve_training_data(directory)
        scenes = {name: SceneKey.from_file(name, file) for name, file in self.dataset.scenes.items()}
        keys = []
        for task in self.dataset.tasks:
            episode = task.episode
            key = EpisodeKey.from_episode(episode.instruction, scenes[episode.scene], episode.start)
            keys.append((episode.id, episode.scene, key))
        return compute_overlap(training_data, keys)

    def _run_rollouts(
        self, tasks: Sequence[EpisodeTask], output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> Sequence[pa.Table]:
        failures = []

        def check_failures(shard: pa.Table) -> None:
            failures.extend(rows.list_failures(shard))
            rows.limit_stored_failures(failures, len(self.dataset.tasks), output_directory)

        config = self._build_worker_config()
        session_count = self.policy.session_count if self.policy else None
        if self.policy and session_count:
            pool = pool._replace(workers=min(pool.workers, session_count))
            config = replace(config, max_episodes=session_count // pool.workers)
            _log_server_limits(self.policy)
        with _SERVER_LOCK if session_count else contextlib.nullcontext():
            ordered_tasks = worker.sort_by_scene(tasks)
            return worker.run_rollouts(
                config, ordered_tasks, output_directory, pool, progress, check_failures
            )

    def _build_worker_config(self) -> worker.RolloutWorkerConfig:
        # A worker could not unpickle the settings before it has loaded the policy's plugin.
        stage = self.stage.model_copy(update={"policy_settings": None})
        recipe = self.context.recipe
        policy = self.policy
        return worker.RolloutWorkerConfig(
            stage,
            build_rollout_config(stage, stage.lighting, recipe.seed),
            recipe.simulator,
            self.embodiment,
            None if policy else self.context.get_checkpoint_directory(self._checkpoint),
            functools.partial(score_rollouts, stage, self.embodiment.step),
            len(self.dataset.tasks),
            build_controller=policy.build_controller if policy else None,
            renders=not (policy and policy.is_scripted),
        )


def _log_server_limits(policy: PolicySource) -> None:
    logger.info("%s limits the episodes in progress to %d.", policy.name, policy.session_count)
    if policy.name.endswith(STREAMVLN_PATH):
        logger.warning(
            "StreamVLN's unmodified server follows a hard-coded instruction. The results are valid only if "
            "this server reads `instruction` from the request's `json` field."
        )


def get_conditions(job: Job) -> dict[str, Any]:
    """Return the settings and input checksums that determine the results of `job`."""
    return job.stage.get_fingerprint_fields() | job.get_fingerprint_inputs()


def format_metrics(metrics: dict[str, Any]) -> str:
    """Format a metrics object as one line for the terminal."""
    labels = {"sr": "SR", "spl": "SPL", "osr": "OSR", "ndtw": "nDTW"}
    parts = [f"INCOMPLETE, {metrics['missing']:,} missing"] if "missing" in metrics else []
    parts += [f"{label} {metrics[key]:5.1%}" for key, label in labels.items() if metrics[key] is not None]
    if metrics["ne"] is not None:
        parts.append(f"NE {metrics['ne']:.2f} m")
    unreachable = f", {metrics['unreachable']:,} unreachable" if "unreachable" in metrics else ""
    episodes = f"({metrics['episodes']:,} episodes on {metrics['simulator']}{unreachable})"
    overlap = format_overlap(metrics.get("training_overlap"))
    parts = [*(parts or ["No goals to score"]), episodes, overlap]
    if "selection_overlap" in metrics:
        parts.append(
            f"WARNING: {metrics['selection_overlap']:,} of these episodes were used to choose this "
            "checkpoint, so the result is optimistic"
        )
    return "  ".join(parts)


def format_incomplete_notice(name: str, directory: Path) -> str:
    """Return a message that lists the failed episodes of the evaluation `name` in `directory`."""
    failures = read_stored_result(directory).failures
    return (
        f"{name} is incomplete: the simulator kept failing on {rows.format_episode_ids(failures)}. "
        f"Run the same command to retry them.\n{failures[-1]['failure']}"
    )


def _read_scored_rows(directory: Path) -> pa.Table:
    """Return the rows that an earlier attempt scored, without those of failed episodes."""
    if (directory / TABLE_FILE).is_file() and (directory / PROBABILITIES_FILE).is_file():
        table = read_rows(directory)
        return table.filter(table["failure"].is_null())
    return SCHEMA.empty_table()
