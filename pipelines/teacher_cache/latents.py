"""Writes and reads latents. A row holds one frame's two raw tensors, each of [grid * grid, width].

The SigLIP column is empty where a frame is never predicted: the first, and all of a question's clip.
"""

import queue
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from infra.storage.sequences import SequenceStore
from model.batch import Column
from model.config import ModelConfig
from model.cuda_graphs import EagerExecutor, create_default_executor
from model.loading.initialization import init_teachers
from model.modules.teachers import Teachers
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX, FrameDataset

COLUMNS: tuple[Column, Column] = "semantic", "spatial"
DECODER_THREAD_COUNT = 4
"""Threads that read and decode frames."""


class LatentStore:
    """The latents of the teachers of `model`. Writes to `directory`, and also reads `shared_directories`."""

    def __init__(self, model: ModelConfig, directory: Path, *shared_directories: Path) -> None:
        self._store = SequenceStore(directory, *shared_directories)
        self._dtype = getattr(torch, model.precision)
        self._token_count = model.grid**2

    def add_latents(self, keys: Sequence[str], latents: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Store each key's semantic and spatial latents, which are each [frames, grid * grid, width]."""
        rows = (
            {"semantic": [b"", *_serialize_rows(semantic[1:])], "spatial": _serialize_rows(spatial)}
            for semantic, spatial in latents
        )
        self._store.add_sequences(COLUMNS, zip(keys, rows, strict=True))

    def read(self, key: str, column: Column, turns: Sequence[int]) -> list[Tensor]:
        """Return a [grid * grid, width] tensor for each of `turns`, without copying the bytes read."""
        rows = (np.frombuffer(row, np.uint8) for row in self._store.read(key, column, turns))
        return [torch.from_dlpack(row).view(self._dtype).view(self._token_count, -1) for row in rows]


def _serialize_rows(tensor: Tensor) -> list[bytes]:
    raw = tensor.contiguous().view(torch.uint8) if tensor.numel() else tensor
    return [row.tobytes() for row in raw.numpy()]


class TeacherCacheWorker:
    """Computes the latents of the frame sequences in `dataset`, and writes them to `store`."""

    def __init__(
        self, teachers: Teachers, executor: EagerExecutor, dataset: FrameDataset, store: LatentStore
    ) -> None:
        self._teachers = teachers
        self._executor = executor
        self._dataset = dataset
        self._store = store

    @classmethod
    def load(
        cls, model: ModelConfig, source_directories: Sequence[Path], cache_directory: Path, device: str
    ) -> Self:
        """Load the teachers of `model` on `device`, and open the frames in `source_directories`."""
        teachers = init_teachers(model).to(device)
        executor = create_default_executor(torch.device(device))
        executor.prepare_modules(teachers)
        return cls(
            teachers, executor, FrameDataset.open(source_directories), LatentStore(model, cache_directory)
        )

    def __call__(self, keys: Sequence[str]) -> int:
        """Cache the frame sequences `keys`, and return their total frame count.

        Threads decode and write while the teachers compute. If anything fails, no shard is written.
        """
        needs_semantic = not all(key.startswith(CLIP_KEY_PREFIX) for key in keys)
        frame_count = 0
        write_queue: queue.SimpleQueue[tuple[Tensor, Tensor] | None] = queue.SimpleQueue()
        with ThreadPoolExecutor(DECODER_THREAD_COUNT + 1) as threads:
            writing = threads.submit(self._store.add_latents, keys, iter(write_queue.get, None))
            try:
                sequences = map(torch.from_numpy, threads.map(self._dataset.read_frames, keys))
                for semantic, spatial in self._teachers.encode_sequences(
                    sequences, needs_semantic, self._executor
                ):
                    write_queue.put((semantic, spatial))
                    frame_count += len(spatial)
            finally:
                write_queue.put(None)
            writing.result()
        return frame_count
