"""Draws each update's episodes, as a pure function of the seed, the update and the group's index."""

import collections
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipelines.core.episode_datasets import EpisodeTask
from prospect.settings import derive_seed


@dataclass(frozen=True)
class SampledTask(EpisodeTask):
    """One rollout of a group."""

    group_index: int
    """Rollouts with the same index have the same episode, and share their work while they agree."""
    rollout_index: int
    seed: int
    """The seed of the rollout's chunks."""


class EpisodeSampler:
    """Draws blocks of `episodes_per_scene` episodes of one scene. Every episode is equally likely."""

    def __init__(
        self, tasks: Sequence[EpisodeTask], seed: int, episodes_per_scene: int, group_size: int
    ) -> None:
        self._tasks = tasks
        self._seed = seed
        self._block_size = episodes_per_scene
        self._group_size = group_size
        self._tasks_by_scene: dict[Path, list[EpisodeTask]] = collections.defaultdict(list)
        for task in tasks:
            self._tasks_by_scene[task.scene].append(task)

    def build_group(self, step: int, group_index: int) -> list[SampledTask]:
        """Return the rollouts to run for the group `group_index` of the update `step`."""
        block_index, offset = divmod(group_index, self._block_size)
        rng = random.Random(derive_seed(self._seed, step, block_index))
        scene_tasks = self._tasks_by_scene[rng.choice(self._tasks).scene]
        block = rng.sample(scene_tasks, min(self._block_size, len(scene_tasks)))
        task = block[offset % len(block)]
        return [
            SampledTask(
                task.dataset,
                task.episode,
                task.scene,
                group_index,
                rollout_index,
                derive_seed(self._seed, step, group_index, task.episode.id, rollout_index),
            )
            for rollout_index in range(self._group_size)
        ]
