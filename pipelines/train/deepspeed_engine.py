"""A module under DeepSpeed ZeRO, with snapshots that load at any world size and ZeRO stage."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import deepspeed
import torch
from torch import Tensor, distributed, nn

from pipelines.config.stages.train import Optimization
from pipelines.train.batching import MAX_BUCKET_ELEMENTS
from pipelines.train.process_group import wait_for_ranks
from pipelines.train.snapshots import Snapshot
from pipelines.train.spec import NonFiniteLossError
from pipelines.train.state_files import StateSlice, load_state, save_state

MOMENTS = "exp_avg", "exp_avg_sq"
OPTIMIZER_BYTES = torch.float32.itemsize * (1 + len(MOMENTS))
"""The size of one parameter's weight and moments."""


def build_deepspeed_config(stage: Optimization, bf16: bool, parameter_count: int) -> dict[str, Any]:
    """Return DeepSpeed's configuration for a model with `parameter_count` trainable parameters.

    Gradients accumulate over micro-batches in float32, whatever the dtype of the weights.
    """
    # DeepSpeed requires an even `allgather_bucket_size`.
    bucket_elements = min(parameter_count + parameter_count % 2 + 2**10, MAX_BUCKET_ELEMENTS)
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # The micro-batch count varies with the packing.
        "gradient_clipping": stage.max_gradient_norm,
        # Without `immediate_grad_update`, ZeRO-1 keeps bfloat16 gradients beside the float32 ones.
        "bf16": {"enabled": bf16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        # ZeRO-1 reduces the accumulated gradient once, in place; bfloat16 would need a full-size copy.
        # ZeRO-2 and -3 reduce each micro-batch's gradient in its own dtype, before accumulating it.
        "communication_data_type": "bf16" if bf16 and stage.zero > 1 else "fp32",
        "zero_optimization": {
            "stage": stage.zero,
            "reduce_bucket_size": bucket_elements,
            "allgather_bucket_size": bucket_elements,
            "overlap_comm": False,
            **({"offload_optimizer": {"device": "cpu"}} if stage.offload_optimizer else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler.
    }


class ZeroEngine:
    """A DeepSpeed engine and its AdamW optimizer. Create it with `from_module`."""

    def __init__(
        self,
        engine: Any,
        adam: torch.optim.AdamW,
        parameters: dict[str, nn.Parameter],
        peak_learning_rates: list[float],
        is_sharded: bool,
    ) -> None:
        self.engine = engine
        """Calling it runs the module's forward pass."""
        self.parameters = parameters
        """The module's parameters by name, including the frozen ones."""
        self._adam = adam
        self._peak_learning_rates = peak_learning_rates
        self._is_sharded = is_sharded
        self._partitions: list[Tensor]
        """This rank's flattened float32 weights, which Adam updates."""
        if is_sharded:
            self._partitions = engine.optimizer.fp32_partitioned_groups_flat
        else:
            self._partitions = [group["params"][0] for group in adam.param_groups]

    @classmethod
    def from_module(
        cls, module: nn.Module, groups: list[dict[str, Any]], stage: Optimization, bf16: bool
    ) -> Self:
        """Partition `module` over the ranks, all of which must call this.

        `groups` are the optimizer's parameter groups, each with its peak learning rate as `lr`.
        """
        peak_learning_rates = [group["lr"] for group in groups]
        parameters = dict(module.named_parameters())
        trainable_count = sum(
            parameter.numel() for parameter in parameters.values() if parameter.requires_grad
        )
        adam = torch.optim.AdamW(groups, weight_decay=stage.weight_decay, fused=True)
        config = build_deepspeed_config(stage, bf16, trainable_count)
        # On a CPU, DeepSpeed would first spend minutes compiling an optional shared-memory transport.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # DeepSpeed would otherwise create a second process group, with torch's default timeout.
        deepspeed.utils.groups._WORLD_GROUP = distributed.group.WORLD
        wait_for_ranks()  # The ranks load their weights at different speeds.
        engine, *_ = deepspeed.initialize(model=module, optimizer=adam, config=config)
        zero_engine = cls(engine, adam, parameters, peak_learning_rates, is_sharded=stage.zero == 3)
        zero_engine._init_adam_state()
        return zero_engine

    @property
    def state_bytes(self) -> int:
        """The size of a snapshot, summed over the ranks."""
        trainable: list[Any] = [
            parameter for parameter in self.parameters.values() if parameter.requires_grad
        ]
        counts = [parameter.ds_numel if self._is_sharded else parameter.numel() for parameter in trainable]
        return OPTIMIZER_BYTES * sum(counts)

    def backward(self, loss: Tensor) -> None:
        """Accumulate the gradient of the scalar `loss`, this micro-batch's summand of the global loss."""
        self.engine.backward(loss * distributed.get_world_size())  # DeepSpeed averages over the ranks.

    def update_weights(self, lr_multiplier: float) -> None:
        """Run one optimizer step, at `lr_multiplier` times each group's peak learning rate."""
        groups = self.engine.optimizer.param_groups
        for group, peak_learning_rate in zip(groups, self._peak_learning_rates, strict=True):
            group["lr"] = lr_multiplier * peak_learning_rate
        self.engine.step()

    def get_gradient_norm(self) -> Tensor:
        """Return the global norm of the last update's gradient before clipping, as a scalar."""
        return torch.as_tensor(self.engine.get_global_grad_norm(), dtype=torch.float32).detach().reshape(())

    def gather_weight(self, name: str) -> Tensor:
        """Return the full parameter `name`, on its device. All ranks must call this, in the same order."""
        if self._is_sharded:
            wait_for_ranks()  # Rank 0 may still be writing the previous weight.
        with deepspeed.zero.GatheredParameters([self.parameters[name]]):
            weight = self.parameters[name].detach()
        _require_finite(name, weight)
        return weight

    @torch.no_grad()
    def set_frozen_weight(self, name: str, weight: Tensor) -> None:
        """Overwrite the frozen parameter `name`. All ranks must call this, with the same `weight`."""
        with deepspeed.zero.GatheredParameters([self.parameters[name]], modifier_rank=0):
            self.parameters[name].copy_(weight)

    def save_partition(self, path: Path) -> None:
        """Write this rank's partition of the float32 weights and Adam's moments, with no collective."""
        slices = list(self._iterate_state())
        for name, _, values in slices:
            if name.endswith("/weight"):
                _require_finite(name.removesuffix("/weight"), values)
        save_state(path, slices)

    @torch.no_grad()
    def load_snapshot(self, snapshot: Snapshot, update_count: int) -> None:
        """Load the weights and Adam's state. All ranks must call this, before the first forward pass.

        `update_count` is the number of updates behind the moments, for Adam's bias correction.
        """
        load_state(snapshot, self._iterate_state())
        for state in self._adam.state.values():
            state["step"].fill_(update_count)
        # Copy the float32 weights into the module's parameters.
        if self._is_sharded:
            for index in range(len(self._partitions)):
                self.engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)
        else:
            self.engine.optimizer.update_lp_params()

    def _init_adam_state(self) -> None:
        """Adam would allocate its state only in its first step, but `load_snapshot` fills it before that."""
        for partition in self._partitions:
            moments = {moment: torch.zeros_like(partition) for moment in MOMENTS}
            self._adam.state[partition] = {"step": partition.new_zeros(()), **moments}

    def _iterate_state(self) -> Iterator[StateSlice]:
        for name, parameter in self.parameters.items():
            if not parameter.requires_grad:
                continue
            partition_index, offset, start, element_count = self._locate_parameter(parameter)
            if element_count <= 0:
                continue
            partition = self._partitions[partition_index]
            for state in "weight", *MOMENTS:
                values = partition.detach() if state == "weight" else self._adam.state[partition][state]
                yield StateSlice(f"{name}/{state}", start, values[offset : offset + element_count])

    def _locate_parameter(self, parameter: Any) -> tuple[int, int, int, int]:
        """Return this rank's slice as (partition index, offset in it, offset in `parameter`, length)."""
        if self._is_sharded:  # Each parameter is padded, and split evenly over the ranks.
            optimizer = self.engine.optimizer
            partition_index, offset, padded_count = optimizer.grad_position[optimizer.get_param_id(parameter)]
            start = distributed.get_rank() * padded_count
            return partition_index, offset, start, min(padded_count, parameter.ds_numel - start)
        mapping = parameter._hp_mapping
        if mapping is None:
            return 0, 0, 0, 0
        fragment = mapping.hp_fragment_address
        return mapping.param_group_index, fragment.start, mapping.lp_fragment_address.start, fragment.numel


def _require_finite(name: str, weight: Tensor) -> None:
    """A gradient can overflow while the loss stays finite. The resulting weights must never be stored."""
    # The extrema propagate NaN. `isfinite` on the weight itself would allocate several times its size.
    if weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise NonFiniteLossError(f"An update left {name} not finite. Lower `learning_rate`.")
