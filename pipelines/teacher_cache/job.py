"""The `cache` stage. It stores latents outside its output, in a cache that stages and runs share."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.sequences import SequenceStore
from model.config import Cut3rConfig, ModelConfig
from pipelines.config.stages.cache import Cache
from pipelines.config.stages.train import Train
from pipelines.core.job import Job
from pipelines.core.outputs import Output, Product
from pipelines.core.progress import Progress
from pipelines.core.weights import download_weights
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX, FrameDataset
from pipelines.teacher_cache.directories import is_empty, resolve_cache_directories, save_markers, write_probe
from prospect.errors import InputError


class _ProbeTask:
    """The first task for a new cache directory. Every other task is a list of keys."""


class CacheJob(Job):
    """Computes the teachers' latents of every frame sequence in `sources` that the cache lacks."""

    PRODUCT = "latents"
    stage: Cache
    sources: dict[str, Product]
    model: ModelConfig
    _teacher_hash: str

    def resolve_inputs(self) -> None:
        context = self.context
        checkpoint = self.stage.checkpoint
        self.sources = list_sources(self.stage)
        if not self.sources:
            raise InputError("The stage has nothing to cache. Set `trajectories` or `questions`.")
        if checkpoint:
            self.model = context.resolve_weights(context.get_model_config(checkpoint))
        else:
            self.model = context.get_model_config(None)
        self._teacher_hash = self.model.hash_teacher_identity()
        context.get_cache_directories(self._teacher_hash)  # Checks that the shared caches exist.
        self.embodiment = context.resolve_embodiment(self.sources, checkpoint)

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        checksums = [output.checksum for output in self._get_source_outputs()]
        return {"recordings": checksums, "teachers": self.model.get_teacher_identity()}

    def is_output_complete(self, output: Output) -> bool:
        return not find_missing_latents(self._list_source_directories(), *self._resolve_directories())

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        from infra.cluster.parallel_map import map_tasks

        start_time = time.monotonic()
        cache_directories = self._resolve_directories()
        source_directories = self._list_source_directories()
        save_markers(self.context.cache)
        missing_lengths = find_missing_latents(source_directories, *cache_directories)
        tasks: list[list[str] | _ProbeTask] = [*_batch_keys(missing_lengths, self.stage.batch)]
        if tasks and is_empty(cache_directories[0]):
            tasks.insert(0, _ProbeTask())
        build_worker = functools.partial(
            _CacheTaskRunner.start, self.model, source_directories, cache_directories[0], bool(pool.gpus)
        )
        tasks_per_worker = 2 if pool.gpus else 1  # A GPU then never waits for its next task to be scheduled.
        frame_count = 0
        with progress.show_bar(sum(missing_lengths.values()), "frames") as set_progress:
            for task_frame_count in map_tasks(build_worker, tasks, pool, tasks_per_worker):
                frame_count += task_frame_count
                set_progress(frame_count)
        return {
            "teachers": self._teacher_hash,
            "computed_frames": frame_count,
            "frames_per_second": frame_count / (time.monotonic() - start_time),
        }

    def format_summary(self, result: dict[str, Any]) -> str:
        configs = {"SigLIP": self.model.backbone, "CUT3R": self.model.spatial}
        untrained = " and ".join(name for name, config in configs.items() if config.is_random)
        is_small = self.model.spatial.enc_depth < Cut3rConfig.model_fields["enc_depth"].default
        size = "small, " if is_small else ""
        note = f"; {size}random and frozen teachers stand in for {untrained}" if untrained else ""
        return f"{result['computed_frames']:,} frames computed{note}"

    def _resolve_directories(self) -> list[Path]:
        """Return the cache directory to write to, then the shared ones. Raises `InputError` if stale."""
        return resolve_cache_directories(self.context, self.model, self._get_source_outputs())

    def _list_source_directories(self) -> list[Path]:
        return [output.directory for output in self._get_source_outputs()]

    def _get_source_outputs(self) -> list[Output]:
        return [self.context.get_output(*source) for source in self.sources.items()]


def list_sources(stage: Cache | Train) -> dict[str, Product]:
    """Map each of the stage's `trajectories` and `questions` to the product that it must hold."""
    return {
        **dict.fromkeys(stage.trajectories, "trajectories"),
        **dict.fromkeys(stage.questions, "questions"),
    }


def find_missing_latents(source_directories: list[Path], *cache_directories: Path) -> dict[str, int]:
    """Map the key of each frame sequence that is in none of `cache_directories` to its frame count."""
    cache_index = SequenceStore(*cache_directories).index
    lengths = FrameDataset.open(source_directories).iterate_lengths()
    return {key: frame_count for key, frame_count in lengths if key not in cache_index}


def _batch_keys(lengths: dict[str, int], batch_size: int) -> list[list[str]]:
    """Group the keys of `lengths` into batches of trajectories, followed by batches of question clips."""
    # Sorted by length, a batch's streams end together and are stored in few files.
    keys = sorted(lengths, key=lambda key: -lengths[key])
    trajectory_keys = [key for key in keys if not key.startswith(CLIP_KEY_PREFIX)]
    clip_keys = [key for key in keys if key.startswith(CLIP_KEY_PREFIX)]
    return [
        group[start : start + batch_size]
        for group in (trajectory_keys, clip_keys)
        for start in range(0, len(group), batch_size)
    ]


class _CacheTaskRunner:
    """Caches the frame sequences of a task, or writes the probe. Returns the number of frames cached."""

    def __init__(
        self, model: ModelConfig, source_directories: list[Path], cache_directory: Path, device: str
    ) -> None:
        self._model = model
        self._source_directories = source_directories
        self._cache_directory = cache_directory
        self._device = device

    @classmethod
    def start(
        cls, model: ModelConfig, source_directories: list[Path], cache_directory: Path, has_gpu: bool
    ) -> Self:
        """Download the weights of `model`, and return a runner that uses the local files."""
        return cls(download_weights(model), source_directories, cache_directory, "cuda" if has_gpu else "cpu")

    def __call__(self, task: list[str] | _ProbeTask) -> int:
        if isinstance(task, _ProbeTask):
            write_probe(self._model, self._cache_directory, self._device)
            return 0
        return self._worker(task)

    @functools.cached_property
    def _worker(self) -> Callable[[list[str]], int]:
        """Built on first use, so that it never shares a GPU's memory with the probe's float32 teachers."""
        from pipelines.teacher_cache.latents import TeacherCacheWorker  # Only workers import torch.

        return TeacherCacheWorker.load(
            self._model, self._source_directories, self._cache_directory, self._device
        )
