"""One rank's part of a model in training. It does not depend on where the batches come from."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from tokenizers import Tokenizer
from torch import Tensor, distributed

from infra.storage.files import download_cached, publish_directory, remove_directory
from model.loading.checkpoint import Checkpoint, build_checkpoint_layout, save_checkpoint
from model.loading.initialization import iterate_initial_weights
from model.loading.weights import build_uninitialized_module, load_state_dict_strict
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from model.modules.spatial import SpatialEncoder
from model.modules.training_model import TrainingModel
from pipelines.config.stages.train import Optimization
from pipelines.core.weights import download_weights
from pipelines.data.training_data import copy_training_data
from pipelines.train.deepspeed_engine import ZeroEngine
from pipelines.train.lora import add_adapters, iterate_base_weights, merge_adapters
from pipelines.train.optimizer_state import OPTIMIZER_DIRECTORY
from pipelines.train.process_group import wait_for_ranks
from pipelines.train.snapshots import Snapshot, write_snapshot
from pipelines.train.spec import OptimizationSpec

ModuleFactory = Callable[[Checkpoint | None], TrainingModel]
"""Builds a stage's module on the CPU, from its starting checkpoint if it has one."""


class DistributedModel:
    """A model under ZeRO, with its restoring and exporting. All ranks must call each method together."""

    def __init__(
        self,
        spec: OptimizationSpec,
        device: torch.device,
        engine: ZeroEngine,
        start_checkpoint: Checkpoint | None,
    ) -> None:
        self.device = device
        self.engine = engine
        self.module: TrainingModel = engine.engine.module
        self._spec = spec
        self._start_checkpoint = start_checkpoint

    @classmethod
    def from_spec(cls, spec: OptimizationSpec, device: torch.device, build_module: ModuleFactory) -> Self:
        """Load the model of `spec` onto `device`, with the optimizer state that it resumes, if any."""
        start_checkpoint = Checkpoint.open(download_cached(spec.start)) if spec.start else None
        module = build_module(start_checkpoint)
        _prepare_module(module, spec, device)
        parameter_groups = _build_parameter_groups(module, spec.stage)
        bf16 = spec.card.model.precision == "bfloat16"
        engine = ZeroEngine.from_module(module.train(), parameter_groups, spec.stage, bf16=bf16)
        model = cls(spec, device, engine, start_checkpoint)
        if spec.start_state:
            model._load_start_state(spec.start_state)
        return model

    def export_checkpoint(self, checkpoint_directory: Path, tokenizer: Tokenizer) -> None:
        """Write a checkpoint, including the agent's frozen spatial encoder."""
        spec = self._spec
        trained_weights = self._iterate_trained_weights()
        if distributed.get_rank() == 0:
            layout = build_checkpoint_layout(spec.card.model) | self.module.get_head_layout()
            weights = itertools.chain(trained_weights, self._iterate_spatial_weights())
            with publish_directory(checkpoint_directory) as temporary_directory:
                copy_training_data(spec.output_directory, temporary_directory)
                save_checkpoint(temporary_directory, spec.card, tokenizer, layout, weights)
        elif spec.stage.zero == 3:
            for _ in trained_weights:  # Take part in the collective by which rank 0 gathers each weight.
                pass
        wait_for_ranks()

    def save_optimizer_state(self) -> None:
        """Store the state after the last update in the output, if it is within `max_optimizer_bytes`."""
        spec = self._spec
        directory = spec.output_directory / OPTIMIZER_DIRECTORY
        rank = distributed.get_rank()
        if rank == 0:
            remove_directory(directory)  # An earlier attempt may have had more ranks.
        wait_for_ranks()
        if self.engine.state_bytes > spec.max_optimizer_bytes:
            return
        snapshot_directory = directory / f"step-{spec.previous_steps + spec.steps}"
        with ThreadPoolExecutor(1) as executor:
            save = self.engine.save_partition
            write_snapshot(snapshot_directory, rank, distributed.get_world_size(), save, executor).result()
        wait_for_ranks()

    def build_replica(self) -> TrainingModel:
        """Return an ordinary module in eval mode with the weights of an export, valid until the next update.

        It runs no collective and touches no state of the engine, so each rank can use it on its own. It
        shares the live weights, except those that it gathers under ZeRO-3 or merges with adapters.
        """
        config = self._spec.card.model
        policy = build_uninitialized_module(Policy, config)
        predictors = build_uninitialized_module(Predictors, config)
        replica = TrainingModel(config, policy, predictors, self.module.terms)
        load_state_dict_strict(replica, dict(self._iterate_trained_weights()), config, "training")
        return replica.to(self.device).eval()

    def load_spatial_encoder(self) -> SpatialEncoder:
        """Return the frozen spatial encoder on the device. Training itself reads its latents from a cache."""
        config = self._spec.card.model
        weights = {name.removeprefix("spatial."): weight for name, weight in self._iterate_spatial_weights()}
        encoder = build_uninitialized_module(SpatialEncoder, config)
        return load_state_dict_strict(encoder, weights, config, "training").to(self.device)

    def _load_start_state(self, state: Snapshot) -> None:
        engine = self.engine
        engine.load_snapshot(state, state.step)
        lora = self._spec.stage.lora
        if lora:  # The checkpoint's weights already contain the adapters that were just loaded.
            for name, weight in iterate_base_weights(engine.parameters, engine.gather_weight, lora):
                engine.set_frozen_weight(name, weight)

    def _iterate_trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        return merge_adapters(self.engine.parameters, self.engine.gather_weight, self._spec.stage.lora)

    def _iterate_spatial_weights(self) -> Iterator[tuple[str, Tensor]]:
        if self._start_checkpoint:
            yield from self._start_checkpoint.load_spatial_encoder().state_dict(prefix="spatial.").items()
        else:
            yield from iterate_initial_weights(download_weights(self._spec.card.model), "spatial")


def _prepare_module(model: TrainingModel, spec: OptimizationSpec, device: torch.device) -> None:
    """Move `model` to `device`, and freeze the parameters that `spec.stage` does not train."""
    stage = spec.stage
    if stage.activation_checkpointing:
        model.policy.enable_activation_checkpointing()
    if stage.lora:
        add_adapters(model.policy.language, stage.lora, spec.seed)
    model.to(device)  # This reads memory-mapped weights, which must not delay a collective.
    model.compile_for_device(device, sharded=stage.zero == 3)
    model.policy.vision.requires_grad_(stage.vision_learning_rate > 0)


def _build_parameter_groups(model: TrainingModel, stage: Optimization) -> list[dict[str, Any]]:
    """Return the optimizer's groups. The vision encoder has its own learning rate."""
    vision_parameters = set(model.policy.vision.parameters())
    other_parameters = [
        parameter
        for parameter in model.parameters()
        if parameter.requires_grad and parameter not in vision_parameters
    ]
    groups = [{"params": other_parameters, "lr": stage.learning_rate}]
    if stage.vision_learning_rate:
        groups.append({"params": list(model.policy.vision.parameters()), "lr": stage.vision_learning_rate})
    return groups
