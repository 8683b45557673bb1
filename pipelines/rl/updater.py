"""Runs the optimizer steps of one update. Each rank trains on the groups that it rolled out."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from model.tokens.rollout_tree import RolloutTreeBuilder
from pipelines.rl.collector import Collection
from pipelines.rl.controller import Trace
from pipelines.rl.objective import RlModel, compute_objective
from pipelines.rl.samples import RolloutSample, build_samples, collate_samples
from pipelines.rl.spec import RlSpec
from pipelines.train.batching import build_packer
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.process_group import gather_objects
from pipelines.train.spec import NonFiniteLossError

MicroBatch = Sequence[Sequence[RolloutSample]]
"""Samples by row."""


class PolicyUpdater:
    """Updates `model`. `reference` is the frozen starting policy, if the loss has a KL term.

    A rank that has fewer micro-batches than another runs `padding_trace` at weight 0, for ZeRO's collectives.
    """

    def __init__(
        self,
        spec: RlSpec,
        model: DistributedModel,
        builder: RolloutTreeBuilder,
        reference: RlModel | None,
        padding_trace: Trace,
    ) -> None:
        self._spec = spec
        self._model = model
        self._builder = builder
        self._reference = reference
        self._padding_trace = padding_trace
        self._packer = build_packer(spec.card, spec.stage)

    def update_policy(self, step: int, collection: Collection) -> dict[str, float]:
        """Train on `collection`, and return the metrics. All ranks must call this together."""
        stage = self._spec.stage
        indices = list(collection.turn_counts)
        minibatch_count = min(stage.minibatches, len(indices))
        minibatches = [indices[offset::minibatch_count] for offset in range(minibatch_count)]
        packed_minibatches = [self._pack_groups(collection, minibatch) for minibatch in minibatches]
        rank_counts = gather_objects(list(map(len, packed_minibatches)))
        batch_counts = map(max, zip(*rank_counts, strict=True))
        weights = [1 / sum(collection.turn_counts[index] for index in minibatch) for minibatch in minibatches]
        optimizer_steps = list(zip(packed_minibatches, batch_counts, weights, strict=True)) * stage.passes
        lr_multiplier = self._spec.get_lr_multiplier(step)
        sums: Any = collections.Counter()
        for micro_batches, batch_count, weight in optimizer_steps:
            step_metrics = self._accumulate_gradients(micro_batches, batch_count, weight)
            if not math.isfinite(step_metrics["loss"]):
                raise NonFiniteLossError(
                    f"The loss is {step_metrics['loss']} at step {step + 1}. Lower `learning_rate`."
                )
            self._model.engine.update_weights(lr_multiplier)
            sums.update(step_metrics | {"gradient_norm": float(self._model.engine.get_gradient_norm())})
        return {name: value / len(optimizer_steps) for name, value in sums.items()} | {
            "learning_rate": lr_multiplier * stage.learning_rate,
            "optimizer_steps": len(optimizer_steps),
        }

    def _pack_groups(self, collection: Collection, indices: Sequence[int]) -> list[MicroBatch]:
        samples: list[RolloutSample] = []
        for group in filter(None, map(collection.local_groups.get, indices)):
            assert group.advantages
            samples += build_samples(
                self._builder, group.instruction, group.traces, group.advantages, self._spec.stage.row_tokens
            )
        return list(self._packer.pack_items(samples)[0])

    def _accumulate_gradients(
        self, micro_batches: Sequence[MicroBatch], batch_count: int, weight: float
    ) -> dict[str, float]:
        """Run `batch_count` micro-batches, and return the metrics of the optimizer step over all ranks."""
        engine = self._model.engine
        batches = (collate_samples(rows, weight) for rows in micro_batches)
        padding_batches = (
            collate_samples([list(build_samples(self._builder, "", [self._padding_trace], [0.0], 1))], 0.0)
            for _ in range(batch_count - len(micro_batches))
        )
        values = []
        for host_batch in itertools.chain(batches, padding_batches):
            batch = host_batch.to(self._model.device)
            with torch.no_grad():
                reference_outputs = self._reference(batch.inputs) if self._reference else None
            metrics = compute_objective(
                self._spec.stage,
                batch,
                engine.engine(batch.inputs),
                reference_outputs.log_probabilities if reference_outputs else None,
            )
            engine.backward(metrics["loss"])
            values.append(torch.stack(list(metrics.values())).detach())
        sums = torch.stack(values).sum(0)
        distributed.all_reduce(sums)
        return dict(zip(metrics, sums.tolist(), strict=True))
