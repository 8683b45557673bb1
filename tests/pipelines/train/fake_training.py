"""Measures one rank's memory under the real DeepSpeed engine, on fake tensors and a fake process group."""

import os
from typing import NamedTuple
from unittest import mock

import torch
from torch import distributed
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from model.batch import Example, LossNormalizer
from model.encoders import get_spatial_width
from model.loading.weights import build_uninitialized_module
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from model.modules.training_model import TrainingModel
from pipelines.train.lora import add_adapters

CPU = torch.device("cpu")


class Measurement(NamedTuple):
    gpu_bytes: list[int]
    """The peak of each micro-batch, or of start-up or the update if that is higher."""
    offloaded_bytes: int


class PeakTracker(MemTracker):
    """A `MemTracker` without per-module statistics, which take minutes at the paper's model size."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.prim.device.default:  # Half of all calls, and it allocates nothing.
            return args[0].fake_device
        if func is torch.ops.aten._local_scalar_dense.default and args[0].constant is None:
            return 0.5 if args[0].is_floating_point() else False  # A finite norm, and no overflow.
        return super().__torch_dispatch__(func, types, args, kwargs)

    def pop_peak_bytes(self):
        peak_bytes = self.get_tracker_snapshot("peak")[CPU]["Total"]
        self._peak_mem.clear()
        return peak_bytes


def measure_training_memory(card, stage, world_size, micro_batches):
    """Each micro-batch is rows of `tests.model.paper_size.Item`. Call this through `run_on_ranks(1, ...)`."""
    from pipelines.train.deepspeed_engine import ZeroEngine

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size))
    distributed.destroy_process_group()
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    batches = [_collate_items(card, rows) for rows in micro_batches]
    # ZeRO-3 compares its trace with rank 0's through a tensor, and fake tensors have no values.
    skip_trace_check = mock.patch(
        "deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks"
    )
    # The other ranks do not exist.
    skip_barrier = mock.patch("pipelines.train.deepspeed_engine.wait_for_ranks")
    # Modules are built in their dtype and on their device, since `to` cannot swap tracked fake tensors.
    skip_moves = mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module)
    with (
        skip_trace_check,
        skip_barrier,
        skip_moves,
        FakeTensorMode(allow_non_fake_inputs=True),
        PeakTracker() as tracker,
    ):
        model = _build_model(card.model, stage)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        engine = ZeroEngine.from_module(
            model, [{"params": trained, "lr": stage.learning_rate}], stage, bf16=True
        )
        start_up_bytes = tracker.pop_peak_bytes() - _count_offloaded_bytes(engine, stage)

        def run_micro_batch(batch):
            copies = (
                torch.empty(field.shape, dtype=field.dtype) if torch.is_tensor(field) else field
                for field in batch
            )
            losses = engine.engine(batch._make(copies))
            engine.backward(losses.total)
            return tracker.pop_peak_bytes()

        run_micro_batch(batches[0])
        engine.update_weights(1.0)  # Adam's moments exist from here on.
        tracker.pop_peak_bytes()
        peaks = list(map(run_micro_batch, batches))
        engine.update_weights(1.0)
        update_bytes = tracker.pop_peak_bytes()
        offloaded_bytes = _count_offloaded_bytes(engine, stage)
    gpu_bytes = [max(start_up_bytes, max(peak, update_bytes) - offloaded_bytes) for peak in peaks]
    return Measurement(gpu_bytes, offloaded_bytes)


def _build_model(config, stage):
    torch.set_default_dtype(torch.bfloat16)
    model = TrainingModel(
        config, build_uninitialized_module(Policy, config), build_uninitialized_module(Predictors, config)
    ).train()
    if stage.activation_checkpointing:
        model.policy.enable_activation_checkpointing()
    if stage.lora:
        add_adapters(model.policy.language, stage.lora, seed=0)
    model.policy.vision.requires_grad_(stage.vision_learning_rate > 0)
    torch.set_default_dtype(torch.float32)
    return model


def _collate_items(card, rows):
    config = card.model
    camera = card.embodiment.camera
    frame = torch.zeros(camera.height, camera.width, 3, dtype=torch.uint8)
    widths = {"semantic": config.backbone.vision.hidden_size, "spatial": get_spatial_width(config.spatial)}

    def read_latents(column, turns):
        return [torch.zeros(config.grid**2, widths[column], dtype=torch.bfloat16)] * len(turns)

    def build_example(item):
        colour = 1.1, 1.1, 1.1
        return Example.from_recording(
            config, item.sample, item.turns, lambda turns: [frame] * len(turns), read_latents, colour
        )

    normalizer = LossNormalizer([item.sample for row in rows for item in row])
    return normalizer.collate_rows([list(map(build_example, row)) for row in rows])


def _count_offloaded_bytes(engine, stage):
    """The buffers that ZeRO-2 allocates on the host. Here they share a device with all others."""
    if not stage.offload_optimizer:
        return 0
    optimizer = engine.engine.optimizer
    weights = optimizer.single_partition_of_fp32_groups
    tensors = [
        *weights,
        *(weight.grad for weight in weights),
        *(moment for state in optimizer.optimizer.state.values() for moment in state.values()),
        *optimizer.param_buffer_of_bit16_for_cpu_offload_groups,
        optimizer.temp_grad_buffer_for_cpu_offload,
    ]
    return sum(tensor.nbytes for tensor in tensors)
