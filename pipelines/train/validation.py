"""Validates the live weights between two updates. Each rank takes a shard of the windows and the episodes."""

import dataclasses
import functools
import gc
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from torch import distributed

from infra.storage.prefetching import prefetch_map
from model.agent import Agent
from model.batch import Batch
from model.cuda_graphs import EAGER_EXECUTOR
from model.modules.training_model import TrainingModel
from model.tokens.prompt_builder import PromptBuilder
from navigation.metrics import average_metrics
from navigation.simulators.restarting import RestartingSimulator
from pipelines.core.curves import VALIDATION_PREFIX, drop_non_finite
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.in_process import evaluate_agent
from pipelines.train.batching import PREFETCH_STEP_COUNT
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.metrics import LossAccumulator
from pipelines.train.process_group import gather_objects, wait_for_ranks
from pipelines.train.rendering import select_render_gpu
from pipelines.train.spec import OptimizationSpec, TrainingSpec, ValidationSpec


class Validator:
    """Computes the metrics of `validation` for the weights that `model` has at the time."""

    def __init__(
        self,
        spec: OptimizationSpec,
        validation: ValidationSpec,
        model: DistributedModel,
        prompt_builder: PromptBuilder,
    ) -> None:
        self._spec = spec
        self._validation = validation
        self._model = model
        self._prompt_builder = prompt_builder

    def compute_metrics(self) -> dict[str, float]:
        """Return the same finite metrics on every rank. All ranks must call this."""
        start_time = time.monotonic()
        device = self._model.device
        # Training must draw the same random numbers as without validation.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            metrics = self._measure_replica(self._model.build_replica())
        if device.type == "cuda":
            gc.collect()  # A reference cycle could hold the replica's weights or the agent's KV cache.
        metrics["seconds"] = time.monotonic() - start_time
        return {VALIDATION_PREFIX + name: value for name, value in drop_non_finite(metrics).items()}

    def _measure_replica(self, replica: TrainingModel) -> dict[str, float | None]:
        metrics: dict[str, float | None] = {}
        if self._validation.trajectories:
            metrics |= self._compute_losses(replica)
        if self._validation.tasks:
            metrics |= self._score_rollouts(replica)
        return metrics

    @functools.cached_property
    def _loader(self) -> TrainingDataLoader:
        """Reads the validation trajectories without augmentation, in an order that no seed changes."""
        assert isinstance(self._spec, TrainingSpec)  # Other stages reject `validation.trajectories`.
        stage = self._spec.stage.model_copy(update={"colour_jitter": 0.0, "colour_effect_probability": 0.0})
        spec = dataclasses.replace(
            self._spec, stage=stage, seed=0, trajectories=self._validation.trajectories, questions=[]
        )
        return TrainingDataLoader.open(spec, self._prompt_builder)

    def _compute_losses(self, replica: TrainingModel) -> dict[str, float]:
        """Return the mean over global batches, weighted by their sizes. Each window is used at most once."""
        loader = self._loader
        device = self._model.device
        batch_size = loader.batch_size
        positions = range(loader.window_count)[: self._validation.settings.max_windows]
        batch_positions = [positions[start : start + batch_size] for start in positions[::batch_size]]

        def load_batches(positions: range) -> tuple[list[Batch], int]:
            samples = list(map(loader.select_sample, positions))
            return loader.shard_batch(samples, distributed.get_rank(), distributed.get_world_size()), len(
                samples
            )

        accumulator = LossAccumulator(replica.terms, self._prompt_builder.actions, device)
        for batches, window_count in prefetch_map(load_batches, batch_positions, 1, PREFETCH_STEP_COUNT):
            for host_batch in batches:
                batch = host_batch.to(device)
                accumulator.add_batch(batch, replica(batch))
            wait_for_ranks()
            accumulator.end_step(window_count)
        return accumulator.pop_metrics()

    def _score_rollouts(self, replica: TrainingModel) -> dict[str, float | None]:
        """Return the means over the scored episodes, and as `missing` the number of the others."""
        tasks = self._validation.tasks
        rank = distributed.get_rank()
        world_size = distributed.get_world_size()
        shard = tasks[rank * len(tasks) // world_size : (rank + 1) * len(tasks) // world_size]
        shard_scores = self._roll_out_shard(replica, shard) if shard else []
        scores = [score for rank_scores in gather_objects(shard_scores) for score in rank_scores]
        return average_metrics(scores) | {"missing": len(tasks) - len(scores)}

    def _roll_out_shard(
        self, replica: TrainingModel, shard: Sequence[EpisodeTask]
    ) -> list[Mapping[str, float | None]]:
        """The simulators and the spatial encoder exist only during this call, to free their memory."""
        validation = self._validation
        embodiment = self._spec.card.embodiment
        device = self._model.device
        has_gpu = device.type == "cuda"
        # CUDA graphs would have to be recorded again for every replica.
        agent = Agent(
            replica.policy, self._model.load_spatial_encoder(), self._prompt_builder, EAGER_EXECUTOR
        )
        with select_render_gpu(device), ExitStack() as stack:
            simulators = [
                stack.enter_context(RestartingSimulator.start(validation.simulator, embodiment, has_gpu))
                for _ in range(validation.settings.simulators)
            ]
            protocol = validation.settings.build_protocol()
            result = evaluate_agent(
                agent, shard, simulators, embodiment, protocol, episode_count=len(validation.tasks)
            )
        return [episode.metrics for episode in result.episodes]
