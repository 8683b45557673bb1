"""The `evals` stage, which evaluates several checkpoints and policies on several sets of episodes.

Each evaluation has a separate fingerprint, so adding a checkpoint repeats no other evaluation.
"""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import write_json
from infra.storage.paths import resolve_path
from model.card import REQUIRED_FILES
from pipelines.config.stages.evaluation import EvalProtocolConfig, Evaluate, EvaluateMany
from pipelines.config.stages.policies import parse_policy_settings
from pipelines.config.stages.train import strip_best_suffix
from pipelines.core.checkpoints import is_remote_checkpoint
from pipelines.core.episode_datasets import EpisodeDataset
from pipelines.core.job import Job
from pipelines.core.lineage import LineageResolver
from pipelines.core.outputs import Output, OutputName
from pipelines.core.progress import Progress
from pipelines.eval.job import EvalJob, format_incomplete_notice, format_metrics, get_conditions
from pipelines.eval.names import label_checkpoints, make_unique_name, shorten_paths
from pipelines.eval.policy_source import PolicySource, resolve_policy
from pipelines.eval.storage import INDEX_FILE, TABLE_FILE, read_index, read_rows
from prospect.errors import CorruptFileError, InputError
from prospect.settings import hash_json


class MultiEvalJob(Job):
    """Runs one `EvalJob` for each combination of dataset, checkpoint or policy, and lighting."""

    PRODUCT = "results"
    SOURCES = EvalJob.SOURCES
    stage: EvaluateMany
    _datasets: dict[str, EpisodeDataset]
    _policies: dict[tuple[str, str], PolicySource]
    """Each policy with its embodiment, by the names of the policy and the dataset."""
    _plugin_modules: list[str]

    def resolve_inputs(self) -> None:
        context = self.context
        stage = self.stage
        cards = []
        for checkpoint in stage.checkpoints:
            exports = self._list_path_exports(checkpoint)
            cards.append(context.get_card(str(exports[0]) if exports else checkpoint))
        embodiments = [card.embodiment for card in cards]
        self._plugin_modules = [module for card in cards for module in card.model.list_plugin_modules()]
        self._policies = {}
        for name in stage.policies:
            settings = parse_policy_settings(name, stage.policy_settings)
            policy = resolve_policy(context, name, settings, stage.max_steps)
            self._plugin_modules += policy.list_plugin_modules()
            for episodes in stage.episodes:
                # The first checkpoint's embodiment makes the policy comparable with that checkpoint.
                self._policies[name, episodes] = policy.bind_embodiment(context, episodes, *embodiments[:1])
        policies = self._policies.values()
        embodiments += [policy.embodiment for policy in policies if policy.embodiment]
        needs_goals = any(policy.needs_goals for policy in policies)
        self._datasets = {
            name: EpisodeDataset.from_name(
                context, name, truth=True, goals=needs_goals, embodiments=embodiments
            )
            for name in stage.episodes
        }
        _ = context.simulator  # Resolve it now, so that an unusable simulator is reported before the run.

    def list_plugin_modules(self) -> list[str]:
        return self._plugin_modules

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        return {"evaluations": [[name, hash_json(get_conditions(job))] for name, job in self._jobs.items()]}

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        """Run every evaluation, and return their metrics objects by name."""
        stage_directory = output_directory.parent
        index = {name: self._get_job_directory(job, output_directory) for name, job in self._jobs.items()}
        for name, job in self._jobs.items():
            job.write_metadata(stage_directory / index[name])
        write_json(output_directory / INDEX_FILE, index)
        return {
            name: job.write_output(stage_directory / index[name], pool, progress)
            for name, job in self._jobs.items()
        }

    def check_reuse(self, output: Output) -> None:
        """Verify the result tables, which are outside the directory of `output` and so not in its
        manifest.
        """
        for directory in read_index(output.directory).values():
            if not (directory / TABLE_FILE).is_file():
                raise InputError(f"{directory / TABLE_FILE} is missing. Restore it.")
            try:
                read_rows(directory)
            except CorruptFileError as error:
                raise InputError(f"{error} Restore it.") from None

    def is_output_complete(self, output: Output) -> bool:
        return not any("missing" in metrics for metrics in output.manifest.result.values())

    def format_summary(self, result: dict[str, Any]) -> str:
        width = max(map(len, result))
        lines = (f"\n  {name:<{width}}  {format_metrics(metrics)}" for name, metrics in result.items())
        return f"{len(result)} evaluations{''.join(lines)}"

    def list_announcements(self, output: Output) -> list[str]:
        directories = read_index(output.directory)
        result = output.manifest.result
        return [
            format_incomplete_notice(name, directory)
            for name, directory in directories.items()
            if "missing" in result[name]
        ]

    def _get_job_directory(self, job: EvalJob, output_directory: Path) -> str:
        """Return the directory of `job`, relative to the stage's. Only its own plugins affect that name."""
        name = OutputName.from_text(output_directory.name)
        assert name
        name = name._replace(fingerprint=hash_json(get_conditions(job))[:12])
        if self.hash_source() == name.source:  # Otherwise --stale keep chose it.
            name = name._replace(source=job.hash_source())
        return f"each/{name}"

    @functools.cached_property
    def _jobs(self) -> dict[str, EvalJob]:
        """The evaluations, by names that are valid in MLflow. Exports are known only after training."""
        protocol = self.stage.model_dump(include=set(EvalProtocolConfig.model_fields), exclude_unset=True)
        lineage = LineageResolver(self.context)
        datasets = zip(shorten_paths(list(self._datasets)), self._datasets, strict=True)
        agents: list[tuple[str, str | None, str | None]]
        agents = [(label, name, None) for label, name in self._resolve_checkpoints().items()]
        agents += [(name.rpartition("://")[2], None, name) for name in self.stage.policies]
        jobs: dict[str, EvalJob] = {}
        for dataset, agent, lighting in itertools.product(datasets, agents, self.stage.lighting):
            dataset_label, episodes = dataset
            label, checkpoint, policy = agent
            if len(self._datasets) > 1:
                label += f" on {dataset_label}"
            if lighting != "day":
                label += f" at {lighting}"
            name = make_unique_name(re.sub(r"[^\w /-]", "_", label), jobs)
            stage = Evaluate(
                kind="eval",
                checkpoint=checkpoint,
                policy=policy,
                policy_settings=self.stage.policy_settings if policy else None,
                episodes=episodes,
                lighting=lighting,
                **protocol,
            )
            source = self._policies[policy, episodes] if policy else None
            jobs[name] = EvalJob.from_stage(
                self.context, self.name, stage, self._datasets[episodes], lineage, source
            )
        return jobs

    def _resolve_checkpoints(self) -> dict[str, str]:
        """Return the stage name or path of each checkpoint by its label, with exports expanded."""
        names = list(dict.fromkeys(self.stage.checkpoints))
        checkpoints = {}
        for label, name in zip(label_checkpoints(names), names, strict=True):
            exports = self._list_path_exports(name)
            if not exports:  # `name` is one checkpoint, not a directory of exports.
                checkpoints[label] = name
                if self.stage.exports:
                    exports = _list_exports(self.context.get_checkpoint_directory(name) / "exports")
            checkpoints |= {f"{label}/{export.name}": str(export) for export in exports}
        return checkpoints

    def _list_path_exports(self, name: str) -> list[Path]:
        """Return the checkpoints in `name` if it is the path of a directory of exports."""
        is_path = strip_best_suffix(name) not in self.context.recipe.stages and not is_remote_checkpoint(name)
        return _list_exports(resolve_path(name)) if is_path else []


def _list_exports(directory: Path) -> list[Path]:
    """Return the complete checkpoints in a directory of exports, sorted by step."""
    complete_exports = [
        path for path in directory.glob("step-*") if all((path / name).is_file() for name in REQUIRED_FILES)
    ]
    return sorted(complete_exports, key=lambda path: (len(path.name), path.name))
