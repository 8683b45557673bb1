"""The `rl` stage. Its output is a checkpoint."""

from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from model.card import Card
from model.config import ModelConfig
from model.loss_config import list_loss_modules
from pipelines.config.stages.rl import REWARDS, ReinforcementLearning
from pipelines.core.curves import MetricHistory
from pipelines.core.episode_datasets import EpisodeDataset, EpisodeTask
from pipelines.core.lineage import LineageResolver, identify_episodes
from pipelines.core.model_overrides import apply_loss_overrides
from pipelines.core.progress import Progress
from pipelines.data.training_data import TrainingData
from pipelines.rl.reward_terms import load_reward_terms
from pipelines.rl.spec import RlSpec
from pipelines.train.base_job import OptimizationJob
from pipelines.train.loss_checks import check_losses
from pipelines.train.validation_inputs import ValidationInputs
from prospect.errors import InputError
from prospect.settings import derive_seed

REWARDS_WITHOUT_GROUND_TRUTH = {"success", "spl", "distance"}


class RlJob(OptimizationJob):
    """Improves a checkpoint on its own rollouts."""

    SOURCES = ("model/**/*.py", "pipelines/train/*.py", "pipelines/rl/**/*.py", "pipelines/rollout/*.py")
    stage: ReinforcementLearning
    datasets: list[EpisodeDataset]
    _teacher_config: ModelConfig | None = None

    def resolve_inputs(self) -> None:
        context = self.context
        stage = self.stage
        parent_card = context.get_card(stage.checkpoint)
        config = apply_loss_overrides(context.recipe, parent_card.model)
        check_losses(config, {})
        self.card = Card.from_model(config, parent_card.embodiment)
        load_reward_terms(stage.rewards)
        if stage.latent_loss:
            _check_latent_loss(config)
            self._teacher_config = context.resolve_weights(config)
        _ = context.simulator  # Resolve it now, so that an unusable simulator is reported before the run.
        truth = not REWARDS_WITHOUT_GROUND_TRUTH.issuperset(self._list_reward_plugins())
        self.datasets = [
            EpisodeDataset.from_name(context, name, truth=truth, embodiments=[self.card.embodiment])
            for name in stage.episodes
        ]
        if not context.problems:
            self._check_ground_truth([dataset for dataset in self.datasets if not dataset.producer])
        if stage.validation:
            self._validation = ValidationInputs.from_settings(context, stage.validation, self.card, [])

    def list_plugin_modules(self) -> list[str]:
        config = self.card.model
        reward_modules = map(REWARDS.get_module_name, self._list_reward_plugins())
        return [*config.list_plugin_modules(), *list_loss_modules(config, {}), *reward_modules]

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        inputs = {
            "episodes": [dataset.compute_checksum() for dataset in self.datasets],
            "checkpoint": self.context.hash_checkpoint(self.stage.checkpoint),
            "simulator": self.context.simulator,
            "seed": self._seed,
            "rewards": self._get_reward_fingerprint_fields(),
            **self.card.get_fingerprint_fields(),
        }
        return inputs | (self._validation.get_fingerprint_inputs() if self._validation else {})

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        spec = self.build_spec(output_directory)
        parent_data = LineageResolver(self.context).collect_training_data(self.card, [], spec.start)
        episode_data = TrainingData.from_episodes(identify_episodes(spec.tasks))
        training_data = TrainingData.merge_records([parent_data, episode_data])
        history = self._run_training(spec, training_data, pool, progress)
        return _summarise_history(history) | self._store_best_checkpoint(spec, history, training_data)

    def build_spec(self, output_directory: Path) -> RlSpec:
        """Return what the workers need. The stage's inputs must have run."""
        self._check_ground_truth(self.datasets)
        tasks: list[EpisodeTask] = [task for dataset in self.datasets for task in dataset.tasks]
        return RlSpec(
            stage=self.stage,
            card=self.card,
            seed=self._seed,
            steps=self.stage.steps,
            tasks=tasks,
            simulator=self.context.recipe.simulator,
            teacher_config=self._teacher_config,
            start=self.context.get_checkpoint_directory(self.stage.checkpoint),
            output_directory=output_directory,
            validation=self._validation.build_spec() if self._validation else None,
        )

    def format_summary(self, result: dict[str, Any]) -> str:
        summary = "{steps:,} updates on {rollouts:,} rollouts".format(**result)
        if result["final_reward"] is not None:
            summary += ", mean reward {initial_reward:.3f} to {final_reward:.3f}".format(**result)
        if result["skipped_steps"]:
            summary += f"; {result['skipped_steps']:,} updates had no group with unequal rewards to train on"
        return summary + self._format_best_step(result)

    @property
    def _seed(self) -> int:
        return derive_seed(self.context.recipe.seed, self.name)

    def _list_reward_plugins(self) -> list[str]:
        return [reward.plugin or name for name, reward in self.stage.rewards.items() if reward.weight]

    def _get_reward_fingerprint_fields(self) -> dict[str, Any]:
        fields = {}
        for name, reward in self.stage.rewards.items():
            plugin = reward.plugin or name
            settings = REWARDS.parse_settings(plugin, reward.settings)
            if reward.weight:
                fields[name] = [reward.weight, plugin, settings and settings.get_fingerprint_fields()]
        return fields

    def _check_ground_truth(self, datasets: list[EpisodeDataset]) -> None:
        if "ndtw" not in self._list_reward_plugins():
            return
        if not all(task.episode.locations for dataset in datasets for task in dataset.tasks):
            raise InputError("The `ndtw` reward needs the ground truth of every episode. Set `gt` in `data`.")


def _check_latent_loss(config: ModelConfig) -> None:
    if not config.prediction.modalities:
        raise InputError("`latent_loss` needs a checkpoint that has predictors. Remove it.")
    if config.prediction.mask == "leaky":
        raise InputError("`latent_loss` does not support model.prediction.mask=leaky. Remove it.")


def _summarise_history(history: MetricHistory) -> dict[str, Any]:
    """The initial and the final reward are the means over a tenth of the updates."""
    records = [history[step] for step in sorted(history)]
    rewards = [record["reward"] for record in records if "reward" in record]
    losses = [record["loss"] for record in records if "loss" in record]
    count = max(len(rewards) // 10, 1)
    return {
        "steps": len(records),
        "skipped_steps": len(records) - len(losses),
        "rollouts": int(sum(record["rollouts"] for record in records)),
        "initial_reward": sum(rewards[:count]) / count if rewards else None,
        "final_reward": sum(rewards[-count:]) / count if rewards else None,
        "final_loss": losses[-1] if losses else None,
    }
