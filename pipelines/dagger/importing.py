"""The `import` stage: existing frames and actions become trajectories."""

import functools
import random
from array import array
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.lazy import LazySequence, group_lazily, select_lazily, sort_lazily, spill_to_disk
from infra.storage.prefetching import map_io
from navigation.simulators import Simulator
from pipelines.config.stages.importing import FORMATS, Import
from pipelines.core.episode_datasets import EpisodeDataset, EpisodeTask, check_tasks
from pipelines.core.job import Job
from pipelines.core.progress import Progress
from pipelines.core.reuse import get_fingerprint
from pipelines.core.sharding import map_shards
from pipelines.core.source import hash_source
from pipelines.dagger import trajectories
from pipelines.dagger.formats import Entry, Listing, read_folder, read_format, select_frame_indices
from pipelines.dagger.formats.streamvln import read_annotations
from pipelines.dagger.import_worker import ImportItem, ImportWorker, replay_actions
from pipelines.dagger.legacy_imports import is_misoriented_output
from pipelines.dagger.source_frames import check_frames, sample_frames
from pipelines.data.frame_datasets import DatasetSize
from pipelines.data.frames import hash_file_metadata
from prospect.errors import InputError, format_bullets
from prospect.settings import hash_json

REPLAY_SCENE_COUNT = 4
"""The number of scenes in the sample that is replayed to validate the declared embodiment."""
REPLAY_EPISODES_PER_SCENE = 8
MIN_REPLAY_SUCCESS_FRACTION = 0.75


class ImportJob(Job):
    """Stores the trajectories in the stage's `folder`, and renders the frames of those that have none."""

    PRODUCT = "trajectories"
    stage: Import
    _source_directory: Path
    _dataset: EpisodeDataset | None
    _listing: Listing
    _entries: Sequence[Entry] = ()
    _items: Sequence[ImportItem]
    _frameless_items: Sequence[ImportItem] = ()
    _replayed_count = 0
    _other_language_count = 0
    _instructions_checksum: str | None = None
    _has_transposed_frames = False

    def resolve_inputs(self) -> None:
        self.embodiment = self.stage.embodiment
        self._source_directory = self.context.resolve_data_path(self.stage.folder)
        self._dataset = None
        if self.stage.episodes:
            self._dataset = EpisodeDataset.from_name(self.context, self.stage.episodes, scenes=False)
        if self._dataset and self._dataset.producer:
            raise InputError("`episodes` must exist already. Name an entry of `data` or a path, not a stage.")
        with self.context.collect_problems():
            self._listing = self._read_listing()
            self._entries = self._listing.entries
            if not all(entry.instructions for entry in self._entries):
                self._attach_instructions()
            with self.context.collect_problems():
                self._check_frames()
            self._items = _match_episodes(self._entries, self._dataset.tasks if self._dataset else [])
            frameless_indices = (index for index, entry in enumerate(self._entries) if not entry.found)
            self._frameless_items = select_lazily(self._items, frameless_indices)
            self._check_frameless_items()
            if self._dataset:
                self._check_replay()

    @property
    def needs_rendering(self) -> bool:
        """Whether any trajectory has no frames on disk."""
        return bool(self._frameless_items)

    def list_plugin_modules(self) -> list[str]:
        name = self.stage.format
        return [FORMATS.get_module_name(name)] if name and not FORMATS.is_builtin(name) else []

    def hash_source(self) -> str | None:
        """Return the digest of a format from another package. The built-in ones have a version instead."""
        module_names = self.list_plugin_modules()
        return hash_source([], module_names) if module_names else None

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        listing_cache = self._listing.listing_cache
        frame_hashes = map_io(
            lambda entry: hash_file_metadata(entry.files, listing_cache),
            self._entries,
            self._source_directory,
        )
        inputs: dict[str, Any] = {
            "version": trajectories.VERSION,
            "name": self.name,
            "annotations": self._listing.checksum,
            "frames": hash_json(list(frame_hashes)),
            "rendered": None,
        }
        if self._dataset and self._frameless_items:
            rendered_tasks = LazySequence(lambda item: item.task, self._frameless_items)
            inputs["rendered"] = [self._dataset.compute_checksum(rendered_tasks), self.context.simulator]
        if self._instructions_checksum:
            inputs["instructions"] = self._instructions_checksum
        if self._needs_transposing(inputs):
            inputs["transposed"] = True
        return inputs

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        build_worker = functools.partial(
            ImportWorker,
            self.name,
            self.embodiment,
            self.context.recipe.simulator,
            output_directory,
            bool(pool.gpus),
        )
        by_scene = sort_lazily(self._items, lambda item: item.task.episode.scene if item.task else "")
        shards = map_shards(build_worker, by_scene, output_directory, pool, progress, "trajectories")
        return trajectories.finalize_trajectories(output_directory, shards) | {
            "rendered": len(self._frameless_items),
            "replayed": self._replayed_count,
            "unfinished": self._listing.unfinished,
            "unsuccessful": self._listing.unsuccessful,
            "other_languages": self._other_language_count,
        }

    def format_summary(self, result: dict[str, Any]) -> str:
        labels = {
            "rendered": "rendered",
            "replayed": "checked by replay",
            "unfinished": "unfinished left out",
            "unsuccessful": "not marked successful left out",
            "other_languages": "in other languages left out",
        }
        counts = (f"{result[key]:,} {text}" for key, text in labels.items() if result.get(key))
        return ", ".join([trajectories.format_trajectory_summary(result), *counts])

    def estimate_size(self) -> DatasetSize:
        turn_counts: list[int] = []
        total_frame_count = 0
        max_text_length = 0
        for entry in self._entries:
            frame_count = len(select_frame_indices(len(entry.actions)))
            total_frame_count += frame_count
            turn_counts += [frame_count - 1] * len(entry.instructions)
            max_text_length = max([max_text_length, *map(len, entry.instructions)])
        return DatasetSize(turn_counts, total_frame_count, max_text_length)

    def _read_listing(self) -> Listing:
        if self.stage.format and not self.stage.annotations:
            return read_format(
                self.stage.format, self._source_directory, self.embodiment, self.stage.format_settings
            )
        if not self.stage.annotations:
            return read_folder(self._source_directory, self.embodiment)
        if not self._source_directory.is_dir():
            raise InputError(
                f"`folder` is {self._source_directory}, which is not a directory. Check the path."
            )
        annotation_files = [self.context.resolve_data_path(path) for path in self.stage.annotations]
        return read_annotations(annotation_files, self._source_directory)

    def _attach_instructions(self) -> None:
        """Give each entry that has no instruction that of its episode."""
        if not self._dataset:
            raise InputError(
                f"The trajectories in {self._source_directory} have no instructions. Set `episodes` to the "
                "entry of `data` that they were recorded on."
            )
        items = _match_episodes(self._entries, self._dataset.tasks)
        missing_names = [item.entry.video for item in items if not (item.entry.instructions or item.task)]
        data_entry = self.context.recipe.data.get(self.stage.episodes or "")
        has_language_filter = data_entry and data_entry.languages
        if missing_names and not (has_language_filter and len(missing_names) < len(items)):
            raise InputError(
                f"In {self._source_directory}, these have no episode of their id in `episodes` to take an "
                f"instruction from. Check that it is the same split:{format_bullets(missing_names, 100)}"
            )
        self._other_language_count = len(missing_names)
        self._entries = spill_to_disk(filter(None, map(_get_instructed_entry, items)))
        self._instructions_checksum = hash_json([(entry.id, entry.instructions) for entry in self._entries])

    def _needs_transposing(self, other_inputs: dict[str, Any]) -> bool:
        """Whether frames have an EXIF orientation. For a simulator's frames, the sample suffices."""
        if self._has_transposed_frames or self._dataset:
            return self._has_transposed_frames
        legacy_fingerprint = get_fingerprint(self.stage.get_fingerprint_fields() | other_inputs)
        legacy_directory = self.context.root / self.name / legacy_fingerprint
        return is_misoriented_output(legacy_directory, self._entries, self.embodiment.camera)

    def _check_frames(self) -> None:
        mismatches = [
            f"{entry.video} has {entry.found} frames for {len(entry.actions)} actions"
            for entry in self._entries
            if entry.found and not entry.files
        ]
        if mismatches:
            raise InputError(
                f"In {self._source_directory}, each trajectory must have one frame for each action:"
                + format_bullets(mismatches, 100)
            )
        self._has_transposed_frames = check_frames(sample_frames(self._entries), self.embodiment.camera)

    def _check_frameless_items(self) -> None:
        unmatched_names = [item.entry.video for item in self._frameless_items if not item.task]
        if unmatched_names:
            raise InputError(
                f"In {self._source_directory}, these have no frames, and no episode of their id to "
                "render them from. Extract the images, or set `episodes`:"
                f"{format_bullets(unmatched_names, 100)}"
            )
        check_tasks(
            self.context, LazySequence(lambda item: item.task, self._frameless_items), self.embodiment
        )

    def _check_replay(self) -> None:
        by_scene = group_lazily(self._items, lambda item: item.task and item.task.scene)
        if by_scene.keys() == {None}:
            raise InputError(
                f"No id in {self._source_directory} is among its `episodes`. "
                "Set `episodes` to the split that the trajectories were recorded on."
            )
        rng = random.Random(0)
        available_groups = [items for scene, items in by_scene.items() if scene and scene.is_file()]
        sample = [
            (item.entry, item.task)
            for items in rng.sample(available_groups, min(REPLAY_SCENE_COUNT, len(available_groups)))
            for item in rng.sample(items, min(REPLAY_EPISODES_PER_SCENE, len(items)))
            if item.task
        ]
        if not sample:
            return
        check_tasks(self.context, [task for _, task in sample], self.embodiment, render=False)
        with Simulator.start(self.context.recipe.simulator, self.embodiment, render=False) as simulator:
            success_count = sum(replay_actions(simulator, entry, task).reaches_goal for entry, task in sample)
        self._replayed_count = len(sample)
        if success_count < MIN_REPLAY_SUCCESS_FRACTION * len(sample):
            raise InputError(
                f"Replayed with {self.embodiment.turn:g} degree turns, only {success_count} of {len(sample)} "
                f"trajectories of {self._source_directory} reach their goals. Check `embodiment`, and that "
                "`episodes` is the release that they were recorded on: headings differ between R2R v1-2 "
                "and v1-3."
            )


def _match_episodes(entries: Sequence[Entry], tasks: Sequence[EpisodeTask]) -> Sequence[ImportItem]:
    """Pair each entry with the task whose episode has the entry's id, if there is one."""
    indices_by_id = {task.episode.id: index for index, task in enumerate(tasks)}
    task_indices = array("q", (indices_by_id.get(entry.id, -1) for entry in entries))

    def get_item(index: int) -> ImportItem:
        task_index = task_indices[index]
        return ImportItem(index, entries[index], tasks[task_index] if task_index >= 0 else None)

    return LazySequence(get_item, range(len(entries)))


def _get_instructed_entry(item: ImportItem) -> Entry | None:
    """Return the entry with its own instructions, or else with its episode's. None if there are neither."""
    if item.entry.instructions:
        return item.entry
    return replace(item.entry, instructions=[item.task.episode.instruction]) if item.task else None
