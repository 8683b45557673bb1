"""One rank's supervised training loop. It needs a process group, but not Ray."""

import functools
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import distributed

from model.loading.checkpoint import Checkpoint
from model.loading.initialization import init_policy, init_predictors
from model.loss_terms import load_loss_terms
from model.modules.training_model import TrainingModel
from pipelines.core.weights import download_weights
from pipelines.train.base_trainer import BaseTrainer
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.metrics import LossAccumulator, UpdateAccumulator
from pipelines.train.process_group import wait_for_ranks
from pipelines.train.spec import NonFiniteLossError, TrainingSpec


class Trainer(BaseTrainer):
    """Updates `model` on the batches of a data loader. Create it with `from_spec`."""

    def __init__(self, spec: TrainingSpec, loader: TrainingDataLoader, model: DistributedModel) -> None:
        super().__init__(model, loader.prompt_builder)
        self.updates = UpdateAccumulator(spec.stage.windows)
        self._spec = spec
        self._loader = loader

    @classmethod
    def from_spec(cls, spec: TrainingSpec, device: torch.device) -> Self:
        loader = TrainingDataLoader.open(spec)
        model = DistributedModel.from_spec(spec, device, functools.partial(_load_module, spec))
        return cls(spec, loader, model)

    def iterate_updates(self) -> Iterator[dict[str, float] | None]:
        """Run the remaining updates, and yield after each one. All ranks must iterate together.

        The item is the metrics every `log_every` steps and after the last step, and otherwise None.
        """
        spec = self._spec
        engine = self.model.engine
        accumulator = LossAccumulator(self.model.module.terms, self.prompt_builder.actions, self.model.device)
        self.updates.reset_interval()
        steps = self._loader.iterate_steps(self.step, distributed.get_rank(), distributed.get_world_size())
        for batches, flops in self.updates.time_input(steps):
            wait_for_ranks()  # The ranks read their batches at different speeds.
            for host_batch in batches:
                batch = host_batch.to(self.model.device)
                losses = engine.engine(batch)
                engine.backward(losses.total)
                accumulator.add_batch(batch, losses)
            loss = accumulator.end_step()
            if not math.isfinite(loss):
                raise NonFiniteLossError(
                    f"The loss is {loss} at step {self.step + 1}. Lower `learning_rate`."
                )
            lr_multiplier = spec.get_lr_multiplier(self.step)
            engine.update_weights(lr_multiplier)
            self.updates.add_update(flops, engine.get_gradient_norm())
            self.step += 1
            if self.step % spec.stage.log_every == 0 or self.step == spec.steps:
                metrics = accumulator.pop_metrics() | self.updates.pop_metrics()
                yield metrics | {"learning_rate": lr_multiplier * spec.stage.learning_rate}
            else:
                yield None

    def count_optimizer_steps(self) -> int:
        return self._spec.previous_steps + self.step

    def pause_clock(self) -> AbstractContextManager[None]:
        return self.updates.pause_clock()


def _load_module(spec: TrainingSpec, checkpoint: Checkpoint | None) -> TrainingModel:
    terms = load_loss_terms(spec.card.model, spec.stage.losses)
    if checkpoint is None:
        config = download_weights(spec.card.model)
        return TrainingModel(config, init_policy(config), init_predictors(config), terms)
    model = TrainingModel(spec.card.model, checkpoint.load_policy(), checkpoint.load_predictors(), terms)
    checkpoint.load_heads(model.heads)
    return model
