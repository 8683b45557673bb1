"""Compares the function that the teachers compute now with the one that filled a cache directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load, save
from torch import Tensor

from infra.storage.checksummed import read_checksummed_file, write_checksummed_file
from model.config import ModelConfig
from model.loading.initialization import init_teachers
from model.modules.teachers import Teachers
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX, FrameDataset
from pipelines.teacher_cache.latents import COLUMNS, LatentStore

FRAME_COUNT = 3
"""The number of frames that are compared. Frames after the first depend on the spatial encoder's state."""
PROBE_TOLERANCE = 2e-3
"""The maximum relative error of a frame's latents. Both sides are float32 for any `model.precision`."""
LATENT_TOLERANCES = {"float32": 5e-3, "bfloat16": 0.1}
"""The tolerance for cached latents, by `model.precision`. A GPU may have computed float32 ones with TF32."""


class TeacherProbe:
    """Compares stored latents of `model` with those that the float32 `teachers` compute."""

    def __init__(self, model: ModelConfig, teachers: Teachers) -> None:
        self._model = model
        self._teachers = teachers

    @classmethod
    def load(cls, model: ModelConfig, device: str = "cpu") -> Self:
        """Load the teachers of `model` in float32 on `device`. The model's weights must be local files."""
        return cls(model, init_teachers(model.copy_with_overrides({"precision": "float32"})).to(device))

    def write(self, path: Path) -> None:
        """Store the latents of fixed frames. The file's name is that of `path` with a checksum added."""
        write_checksummed_file(path, save(self._compute_latents(_build_probe_frames())))

    def matches_probe(self, path: Path) -> bool:
        """Whether the teachers reproduce the probe that is stored in `path`."""
        stored_latents = load(read_checksummed_file(path))
        return _are_close(stored_latents, self._compute_latents(_build_probe_frames()), PROBE_TOLERANCE)

    def matches_latents(self, directory: Path, dataset: FrameDataset, key: str, frame_count: int) -> bool:
        """Whether the teachers reproduce the first latents in `directory` of the frame sequence `key`."""
        turns = range(min(frame_count, FRAME_COUNT))
        actual_latents = self._compute_latents(torch.from_numpy(dataset.read_frames(key, turns)))
        store = LatentStore(self._model, directory)
        stored_latents = {"spatial": torch.stack(store.read(key, "spatial", turns))}
        if len(turns) > 1 and not key.startswith(CLIP_KEY_PREFIX):
            stored_latents["semantic"] = torch.stack(store.read(key, "semantic", turns[1:]))
            actual_latents["semantic"] = actual_latents["semantic"][1:]
        return _are_close(stored_latents, actual_latents, LATENT_TOLERANCES[self._model.precision])

    def _compute_latents(self, frames: Tensor) -> dict[str, Tensor]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            (latents,) = self._teachers.encode_sequences([frames])
        return {column: tensor.contiguous() for column, tensor in zip(COLUMNS, latents, strict=True)}


def _build_probe_frames() -> Tensor:
    """Return gradients and edges as uint8 [FRAME_COUNT, 480, 640, 3]. Stored probes depend on the values."""
    axes = map(torch.arange, (FRAME_COUNT, 480, 640, 3))
    turn, row, column, channel = torch.meshgrid(*axes, indexing="ij")
    gradient = (row * (channel + 1) + column * (turn + 1)) // 4
    checkers = (row // 7 ^ (column + 40 * turn) // 11) * (channel + 1)
    return ((gradient + checkers) % 256).to(torch.uint8)


def _are_close(stored: Mapping[str, Tensor], actual: Mapping[str, Tensor], tolerance: float) -> bool:
    """Whether each frame of each `stored` column is within a relative L2 error of `tolerance`."""
    for column, expected in stored.items():
        if expected.shape != actual[column].shape:
            return False
        errors = (actual[column] - expected.float()).flatten(1).norm(dim=1)
        if not (errors <= tolerance * expected.float().flatten(1).norm(dim=1)).all():
            return False
    return True
