"""The episodes that a stage names, with the scene file of each."""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from infra.storage.lazy import LazySequence, group_lazily, spill_to_disk
from navigation.episodes import (
    Episode,
    attach_ground_truth,
    find_scene,
    get_ground_truth_path,
    stream_episodes,
)
from navigation.geometry import compute_path_length
from navigation.simulators import is_builtin
from pipelines.core.context import Producer, RunContext
from pipelines.core.scene_checks import check_scenes
from pipelines.data.frame_datasets import DatasetSize
from pipelines.data.frames import hash_file_metadata
from pipelines.data.scenes import hash_scene
from prospect.actions import CHUNK_LENGTH
from prospect.embodiment import Embodiment
from prospect.errors import InputError
from prospect.files import hash_file
from prospect.settings import hash_json

EPISODES_FILE = "episodes.json.gz"
"""The episode file in the output of a `generate` stage."""
SCENES_DIRECTORY = "scenes"
"""The scene directory in the output of a `generate` stage."""
ACTIONS_PER_METRE = 6
"""The number of actions per metre of reference path, measured on R2R's ground truth."""


@dataclass(frozen=True)
class EpisodeTask:
    """An episode to roll out, with the label of its dataset and the file of its scene."""

    dataset: str
    episode: Episode
    scene: Path

    @property
    def key(self) -> tuple[str, str]:
        """The dataset label and the episode id. Ids alone may collide between datasets."""
        return self.dataset, self.episode.id


class _DatasetPaths(NamedTuple):
    episodes: Path
    ground_truth: Path | None
    scenes: Path


class EpisodeDataset:
    """A stage's input episodes. If a `producer` generates them, they are readable only after it has run."""

    def __init__(
        self, context: RunContext, name: str, producer: Producer | None, truth: bool, goals: bool
    ) -> None:
        self._context = context
        self._name = name
        self.producer = producer
        self._loads_ground_truth = truth
        self._requires_goals = goals

    @classmethod
    def from_name(
        cls,
        context: RunContext,
        name: str,
        truth: bool = False,
        scenes: bool = True,
        goals: bool = True,
        embodiments: Iterable[Embodiment] = (),
    ) -> Self:
        """Return the dataset `name`: an entry of the recipe's `data`, a stage or the path of an output.

        `truth` also loads the ground-truth file, and `goals` requires every episode to have a goal. `scenes`
        requires that the simulator supports every episode with each of `embodiments`, by default the
        recipe's. Files that already exist are validated now, and their errors go to `context.problems`.
        """
        producer = None if name in context.recipe.data else context.find_producer(name, "episodes")
        dataset = cls(context, name, producer, truth, goals)
        if not producer:
            with context.collect_problems():
                tasks = dataset.tasks  # This reads and validates the files.
                if tasks and scenes:
                    dataset._check_scenes(list(dict.fromkeys(embodiments)) or [context.recipe.embodiment])
        return dataset

    @functools.cached_property
    def tasks(self) -> Sequence[EpisodeTask]:
        """The episodes in file order, each read from disk on access."""
        label = self._label
        scenes = self.scenes
        ground_truth_path = self._paths.ground_truth
        episodes = (
            self._file.episodes
            if ground_truth_path is None
            else self._file.load_with_ground_truth(ground_truth_path, _get_file_version(ground_truth_path))
        )
        return LazySequence(lambda episode: EpisodeTask(label, episode, scenes[episode.scene]), episodes)

    @functools.cached_property
    def scenes(self) -> dict[str, Path]:
        """The file of each scene that an episode names."""
        if self._requires_goals and self._file.goalless_count:
            raise InputError(
                f"{self._file.goalless_count:,} episodes of {self._paths.episodes} have no goal, "
                "as in a test split. Use another split."
            )
        return {name: find_scene(self._paths.scenes, name) for name in self._file.scenes}

    @property
    def expected_size(self) -> DatasetSize:
        """The estimated size of the expert's trajectories on these episodes."""
        return self.producer.estimate_size() if self.producer else self._file.expected_size

    def compute_checksum(self, tasks: Iterable[EpisodeTask] | None = None) -> str:
        """Return a checksum of `tasks` (by default, all), the episode files and the tasks' scenes."""
        path, ground_truth_path, _ = self._paths
        keys = []
        files = {}
        for task in tasks or self.tasks:
            keys.append(task.key)
            files[task.episode.scene] = task.scene
        scenes = {name: hash_scene(file) for name, file in files.items()}
        options = [] if self._strips_instructions else [{"strip_instructions": False}]
        return hash_json(
            keys, hash_file(path), ground_truth_path and hash_file(ground_truth_path), scenes, *options
        )

    def _check_scenes(self, embodiments: Sequence[Embodiment]) -> None:
        if not is_builtin(self._context.simulator):  # Only the built-in simulator's checks read the episodes.
            check_scenes(self._context, dict.fromkeys(self.scenes.values(), ()), embodiments[0])
            return
        for embodiment in embodiments:
            check_tasks(self._context, self.tasks, embodiment)

    @functools.cached_property
    def _file(self) -> "_EpisodeFile":
        path = self._paths.episodes
        files = self._context.recipe.data.get(self._name)
        languages = tuple(files.languages if files else ())
        return _load_episode_file(path, languages, self._strips_instructions, _get_file_version(path))

    @property
    def _strips_instructions(self) -> bool:
        files = self._context.recipe.data.get(self._name)
        return files is None or files.strip_instructions

    @functools.cached_property
    def _label(self) -> str:
        """The dataset's name in outputs, which is never a local path."""
        is_named = self._name in self._context.recipe.data or self._name in self._context.recipe.stages
        return (
            self._name if is_named else self._context.get_output(self._name, "episodes").manifest.fingerprint
        )

    @functools.cached_property
    def _paths(self) -> _DatasetPaths:
        files = self._context.recipe.data.get(self._name)
        if files:
            episodes_path = self._context.resolve_data_path(files.episodes)
            scenes_directory = self._context.resolve_data_path(files.scenes)
        else:
            output_directory = self._context.get_output(self._name, "episodes").directory
            episodes_path = output_directory / EPISODES_FILE
            scenes_directory = output_directory / SCENES_DIRECTORY
        if files and files.gt:
            ground_truth_path: Path | None = self._context.resolve_data_path(files.gt)
        else:
            default_path = get_ground_truth_path(episodes_path)
            ground_truth_path = default_path if default_path.is_file() else None
        return _DatasetPaths(
            episodes_path, ground_truth_path if self._loads_ground_truth else None, scenes_directory
        )


class _EpisodeFile:
    """A parsed episode file. Its episodes stay on disk, so statistics over all of them are computed once."""

    def __init__(self, episodes: Sequence[Episode], scenes: list[str], goalless_count: int) -> None:
        self.episodes = episodes
        self.scenes = scenes
        self.goalless_count = goalless_count
        # `_version` only invalidates the cache entry.
        self.load_with_ground_truth = functools.lru_cache(2)(
            lambda path, _version: spill_to_disk(attach_ground_truth(episodes, path))
        )

    @functools.cached_property
    def expected_size(self) -> DatasetSize:
        """An estimate of the size of the expert's trajectories, from the lengths of the reference paths."""
        turn_counts = []
        frame_counts_by_route = {}
        max_instruction_length = 0
        for episode in self.episodes:
            action_count = 1 + ACTIONS_PER_METRE * compute_path_length(episode.reference_path)
            turn_count = math.ceil(action_count / CHUNK_LENGTH)
            turn_counts.append(turn_count)
            route = hash((episode.scene, episode.start, episode.reference_path))
            frame_counts_by_route[route] = turn_count + 1
            max_instruction_length = max(max_instruction_length, len(episode.instruction))
        return DatasetSize(turn_counts, sum(frame_counts_by_route.values()), max_instruction_length)


@functools.lru_cache(16)
def _load_episode_file(
    path: Path, languages: tuple[str, ...], strip_instructions: bool, _version: object
) -> _EpisodeFile:
    """Parse `path` once per `_version`, because stages and the runs of a sweep share episode files."""
    episode_counts_by_scene = collections.Counter[str]()
    goalless_count = 0

    def count_episode(episode: Episode) -> Episode:
        nonlocal goalless_count
        episode_counts_by_scene[episode.scene] += 1
        goalless_count += not episode.goals
        return episode

    episodes = spill_to_disk(map(count_episode, stream_episodes(path, languages, strip_instructions)))
    return _EpisodeFile(episodes, list(episode_counts_by_scene), goalless_count)


def _get_file_version(path: Path) -> object:
    return path.is_file() and hash_file_metadata([str(path)])


def check_tasks(
    context: RunContext, tasks: Sequence[EpisodeTask], embodiment: Embodiment, render: bool = True
) -> None:
    """Raises `InputError` unless the run's simulator can simulate `tasks`, with textures if `render`."""
    groups = group_lazily(tasks, lambda task: task.scene)
    episodes_by_scene = {
        scene: LazySequence(lambda task: task.episode, group) for scene, group in groups.items()
    }
    check_scenes(context, episodes_by_scene, embodiment, render)
