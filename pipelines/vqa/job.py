"""The `questions` stage: conversations and their frames, stored as trajectories are."""

import functools
import logging
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.lazy import sort_lazily, spill_to_disk
from infra.storage.listing_cache import ListingCache
from infra.storage.paths import parse_path
from infra.storage.prefetching import map_io
from pipelines.config.stages.questions import Questions
from pipelines.core.job import Job
from pipelines.core.progress import Progress
from pipelines.core.sharding import map_shards
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX, DatasetSize, finalize_table, store_rows
from pipelines.data.frame_names import SUFFIXES
from pipelines.data.frames import hash_file_metadata
from pipelines.vqa.annotations import Document, Row, read_questions
from pipelines.vqa.selection import QuestionItem, RowSelector
from prospect.embodiment import Camera
from prospect.errors import InputError, format_bullets
from prospect.files import hash_file

logger = logging.getLogger(__name__)

VERSION = 1
"""Changes whenever the same files would be stored differently."""
TABLE_FILE = "questions.parquet"
SAMPLE_MEDIA_COUNT = 32
"""The number of media files that are checked for the formats that earlier releases misread."""
MIN_DECODABLE_FRACTION = 0.9

EXCHANGE = pa.struct({"frames": pa.int32(), "question": pa.string(), "answer": pa.string()})
SCHEMA = pa.schema({"usable": pa.bool_(), "exchanges": pa.list_(EXCHANGE), "frames": pa.string()})


class QuestionsJob(Job):
    """Stores the conversations and documents in the stage's `annotations`, with frames from `media`."""

    PRODUCT = "questions"
    stage: Questions
    _media_directory: Path
    _annotation_files: list[Path]
    _items: Sequence[QuestionItem] = ()
    _skipped_count = 0
    _media_fingerprint = ""
    _media_sample: Sequence[str] = ()

    def resolve_inputs(self) -> None:
        self.embodiment = self.context.recipe.embodiment
        self._media_directory = self.context.resolve_data_path(self.stage.media)
        self._annotation_files = []
        for path in map(self.context.resolve_data_path, self.stage.annotations):
            self._annotation_files += sorted(path.glob("*.jsonl")) or [path]
        previous_problem_count = len(self.context.problems)
        rows = spill_to_disk(self._read_rows())
        if len(self.context.problems) == previous_problem_count:
            with self.context.collect_problems():
                self._select_items(rows)

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        inputs = {
            "version": VERSION,
            "annotations": list(map(hash_file, self._annotation_files)),
            "media": self._media_fingerprint,
            "embodiment": self.embodiment.get_fingerprint_fields(),
            "seed": self.context.recipe.seed if self.stage.limit else None,
        }
        if self._has_misread_media():
            inputs["decoder"] = 2
        return inputs

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        build_worker = functools.partial(
            QuestionWorker, self.stage.frames, self.embodiment.camera, output_directory
        )
        by_clip = sort_lazily(self._items, lambda item: item.files)
        shards = map_shards(
            build_worker, by_clip, output_directory, pool._replace(gpus=0), progress, "conversations"
        )
        usable_flags = [is_usable for shard in shards for is_usable in shard["usable"].to_pylist()]
        if sum(usable_flags) < MIN_DECODABLE_FRACTION * len(usable_flags):
            corrupt_files = dict.fromkeys(
                item.files[0] for item, is_usable in zip(by_clip, usable_flags, strict=True) if not is_usable
            )
            raise InputError(f"Over a tenth of the media cannot be decoded:{format_bullets(corrupt_files)}")
        finalize_table(output_directory / TABLE_FILE, shards)
        return {
            "conversations": sum(usable_flags),
            "undecodable": usable_flags.count(False),
            "skipped": self._skipped_count,
        }

    def format_summary(self, result: dict[str, Any]) -> str:
        labels = {"skipped": "skipped without media", "undecodable": "whose media cannot be decoded"}
        counts = (f"{result[key]:,} {label}" for key, label in labels.items() if result.get(key))
        return ", ".join([f"{result['conversations']:,} conversations", *counts])

    def estimate_size(self) -> DatasetSize:
        def count_frames(files: tuple[str, ...]) -> int:
            return sum(1 if file.lower().endswith(SUFFIXES) else self.stage.frames for file in files)

        clips = [item.files for item in self._items]
        max_text_length = max(
            (sum(len(question + answer) for _, question, answer in item.exchanges) for item in self._items),
            default=0,
        )
        return DatasetSize(
            list(map(count_frames, clips)), sum(map(count_frames, set(clips))), max_text_length
        )

    def _has_misread_media(self) -> bool:
        from pipelines.vqa.media import was_misread

        return any(map_io(was_misread, map(parse_path, self._media_sample), self._media_directory))

    def _read_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each row that matches `sources`, with the index of its annotation file."""
        sources = [source.lower() for source in self.stage.sources]
        for file_index, file in enumerate(self._annotation_files):
            with self.context.collect_problems():
                for row in read_questions(file):
                    if _matches_sources(row, sources):
                        yield file_index, row

    def _select_items(self, rows: Sequence[tuple[int, Row]]) -> None:
        """Select the rows and fingerprint their media, so that one temporary listing serves both."""
        listing_cache = ListingCache()
        selector = RowSelector(self._annotation_files, self._media_directory, listing_cache)
        self._items = spill_to_disk(selector.select_items(rows, self.stage.limit, self.context.recipe.seed))
        files = dict.fromkeys(file for item in self._items for file in item.files)
        self._media_fingerprint = hash_file_metadata(files, listing_cache)
        self._media_sample = random.Random(0).sample(list(files), min(SAMPLE_MEDIA_COUNT, len(files)))
        self._skipped_count = selector.skipped_count
        if self._skipped_count:
            logger.info(
                "%s: %s rows are used, and %s are skipped because their media are not in %s.%s",
                self.name,
                f"{len(self._items):,}",
                f"{self._skipped_count:,}",
                self._media_directory,
                format_bullets(selector.missing_clips, 5),
            )


def _matches_sources(row: Row, sources: list[str]) -> bool:
    if not sources or isinstance(row, Document):
        return True
    media_path = row.media_paths[0].lower()
    return any(source in media_path for source in sources)


class QuestionWorker:
    """Stores up to `frame_count` frames of each media file in `output_directory`, at the size of `camera`."""

    def __init__(self, frame_count: int, camera: Camera, output_directory: Path) -> None:
        self._frame_count = frame_count
        self._camera = camera
        self._output_directory = output_directory
        self._get_frames = functools.lru_cache(8)(self._decode_file)

    def __call__(self, items: Sequence[QuestionItem]) -> pa.Table:
        """Store the frames of `items`, and return their rows in `SCHEMA`."""
        return store_rows(self._output_directory, SCHEMA, map(self._build_row, items), prefix=CLIP_KEY_PREFIX)

    def _decode_file(self, file: str) -> list[bytes]:
        from pipelines.vqa.media import read_frames

        return read_frames(parse_path(file), self._frame_count, self._camera)

    def _build_row(self, item: QuestionItem) -> tuple[dict[str, Any], list[bytes]]:
        if not all(map(self._get_frames, item.files)):
            return {"usable": False}, []
        exchanges = [
            {
                "frames": sum(len(self._get_frames(file)) for file in files),
                "question": question,
                "answer": answer,
            }
            for files, question, answer in item.exchanges
        ]
        images = [image for file in item.files for image in self._get_frames(file)]
        return {"usable": True, "exchanges": exchanges}, images
