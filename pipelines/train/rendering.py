"""Lets a training rank's simulators render on the rank's own GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from infra.environment import override_environment


@contextmanager
def select_render_gpu(device: torch.device) -> Iterator[None]:
    """Make the simulators that start or restart in this context render on `device`, if it is a GPU.

    A simulator renders on its first visible GPU, and a rank sees all GPUs of its node.
    """
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()  # The renderers allocate outside torch.
    visible_ids = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_id = visible_ids.split(",")[device.index] if visible_ids else str(device.index)
    with override_environment(CUDA_VISIBLE_DEVICES=gpu_id):
        yield
