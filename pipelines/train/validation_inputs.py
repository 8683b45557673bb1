"""Resolves the inputs of validation in the driver, and records what the best checkpoint was chosen on."""

import heapq
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from model.card import Card
from pipelines.config.stages.validation import ROLLOUT_METRICS, Validation
from pipelines.core.context import RunContext
from pipelines.core.episode_datasets import EpisodeDataset, EpisodeTask
from pipelines.core.lineage import LineageResolver, identify_episodes
from pipelines.core.outputs import Output
from pipelines.data.frame_datasets import FrameDataset
from pipelines.data.training_data import EpisodeKey, TrainingData
from pipelines.rollout.worker import sort_by_scene
from pipelines.train.metric_names import list_loss_metrics
from pipelines.train.spec import ValidationSpec
from prospect.errors import InputError, suggest_name
from prospect.settings import hash_json


class ValidationInputs:
    """The trajectories and episodes that a training stage validates on. Create it with `from_settings`."""

    def __init__(
        self, context: RunContext, settings: Validation, card: Card, dataset: EpisodeDataset | None
    ) -> None:
        self._context = context
        self._settings = settings
        self._card = card
        self._dataset = dataset

    @classmethod
    def from_settings(
        cls, context: RunContext, settings: Validation, card: Card, loss_terms: Iterable[str]
    ) -> Self:
        """Check `settings` for the model of `card`, whose loss has `loss_terms`, or raise `InputError`."""
        metrics = list_loss_metrics(loss_terms) if settings.trajectories else []
        dataset = None
        if settings.episodes:
            metrics += ROLLOUT_METRICS
            dataset = EpisodeDataset.from_name(
                context, settings.episodes, truth=True, embodiments=[card.embodiment]
            )
            _ = context.simulator  # Resolve it now, so that an unusable simulator is reported before the run.
        if settings.selection_metric not in metrics:
            raise InputError(
                f"`validation.metric` is {settings.metric!r}, which this validation does not compute. "
                "Losses need `validation.trajectories`, and rollout metrics `validation.episodes`. "
                + suggest_name(settings.selection_metric, metrics)
            )
        return cls(context, settings, card, dataset)

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        """Return what the curves and the best checkpoint depend on besides the settings."""
        inputs: dict[str, Any] = {"validation_recordings": [output.checksum for output in self._outputs]}
        if self._dataset:
            inputs["validation_episodes"] = self._dataset.compute_checksum()
            inputs["simulator"] = self._context.simulator
        return inputs

    def build_spec(self) -> ValidationSpec:
        """Return the resolved inputs. Raises `InputError` if a validation would have nothing to compute."""
        directories = [output.directory for output in self._outputs]
        if directories and not len(FrameDataset.open(directories, ["turns"]).table):
            raise InputError("`validation.trajectories` has no usable trajectory.")
        metric = self._settings.selection_metric
        if metric in ("ndtw", "sdtw") and not any(task.episode.locations for task in self._tasks):
            raise InputError(f"`validation.metric` is {metric!r}, but the episodes have no ground truth.")
        return ValidationSpec(self._settings, directories, self._tasks, self._context.recipe.simulator)

    def record_selection(self, training_data: TrainingData, best_directory: Path) -> None:
        """Write `training_data` to `best_directory`, with the episodes that decide the metric."""
        if self._settings.selection_metric in ROLLOUT_METRICS:
            keys: Iterable[EpisodeKey] = identify_episodes(self._tasks)
        else:
            directories = [output.directory for output in self._outputs]
            resolver = LineageResolver(self._context)
            keys = resolver.collect_training_data(self._card, directories, None).iterate_episodes()
        selection_record = TrainingData(selection=TrainingData.from_episodes(keys))
        TrainingData.merge_records([training_data, selection_record]).write(best_directory)

    @cached_property
    def _outputs(self) -> list[Output]:
        return [self._context.get_output(name, "trajectories") for name in self._settings.trajectories]

    @cached_property
    def _tasks(self) -> list[EpisodeTask]:
        """The sampled episodes. They are grouped by scene, so that each rank loads few scenes."""
        tasks = self._dataset.tasks if self._dataset else []
        if self._settings.max_episodes:
            tasks = heapq.nsmallest(
                self._settings.max_episodes, tasks, lambda task: hash_json(task.episode.id)
            )
        return list(sort_by_scene(tasks)) if tasks else []
