"""Selects the rows of a `questions` stage whose media exist, up to its `limit`."""

import functools
import itertools
import math
import random
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from infra.storage.listing_cache import ListingCache
from pipelines.vqa.annotations import Conversation, Document, Row
from prospect.errors import InputError, format_bullets
from prospect.instructions import find_encoding_problem

MAX_MISSING_FRACTION = 0.1
"""The fraction of distinct clips, rounded up, that may be missing. More indicates a wrong path or an
incomplete download."""

Exchange = tuple[tuple[str, ...], str, str]
"""The media files that precede a question, the question, and its answer."""


@dataclass(frozen=True)
class QuestionItem:
    """One selected conversation or document. `key` identifies it within the stage."""

    key: int
    exchanges: list[Exchange]

    @property
    def files(self) -> tuple[str, ...]:
        """The media files of all exchanges, in order."""
        return tuple(file for files, *_ in self.exchanges for file in files)


class RowSelector:
    """Resolves the media of the rows of `annotation_files` under `media_directory`."""

    def __init__(
        self, annotation_files: Sequence[Path], media_directory: Path, listing_cache: ListingCache
    ) -> None:
        self._annotation_files = annotation_files
        self._media_directory = media_directory
        self._listing_cache = listing_cache
        self._first_shard_number = min(_parse_shard_numbers(annotation_files), default=0)
        self._get_image_directories = functools.cache(self._find_image_directories)
        self._clips: dict[tuple[str, ...], str | None] = {}
        self.skipped_count = 0
        """The number of sampled rows whose media do not exist."""

    @property
    def missing_clips(self) -> list[str]:
        """The first candidate path of each clip that was not found."""
        return [candidates[0] for candidates, clip in self._clips.items() if clip is None]

    def select_items(
        self, rows: Sequence[tuple[int, Row]], limit: int | None, seed: int
    ) -> Iterator[QuestionItem]:
        """Yield up to `limit` items from `rows`, which are paired with their annotation file's index.

        Rows without media are skipped and do not count towards `limit`. Raises `InputError` if too many are.
        """
        if not self._media_directory.is_dir():
            raise InputError(f"`media` is {self._media_directory}, which is not a directory. Check the path.")
        item_count = 0
        for key, index in enumerate(_sample_indices(len(rows), limit, seed)):
            file_index, row = rows[index]
            if isinstance(row, Document):
                exchanges = self._build_document_exchanges(row, file_index)
            else:
                exchanges = self._build_conversation_exchanges(row, file_index)
            if not exchanges:
                self.skipped_count += 1
                continue
            self._check_encoding(exchanges, file_index)
            yield QuestionItem(key, exchanges)
            item_count += 1
            if item_count == limit:
                break
        self._validate_counts(item_count)

    def _check_encoding(self, exchanges: list[Exchange], file_index: int) -> None:
        for _, question, answer in exchanges:
            problem = find_encoding_problem(question) or find_encoding_problem(answer)
            if problem:
                raise InputError(
                    f"In {self._annotation_files[file_index]}, a text about {exchanges[0][0][0]} {problem}."
                )

    def _validate_counts(self, item_count: int) -> None:
        missing_clips = self.missing_clips
        if len(missing_clips) > math.ceil(MAX_MISSING_FRACTION * len(self._clips)) or (
            missing_clips and not item_count
        ):
            raise InputError(
                f"{len(missing_clips):,} of {len(self._clips):,} clips are not in {self._media_directory}. "
                f"Check `media`, or extract them:{format_bullets(missing_clips, 100)}"
            )
        if not item_count:
            raise InputError(
                f"No row of {self._annotation_files[0]} is left. "
                f"Check `sources`, and the media in {self._media_directory}."
            )

    def _build_conversation_exchanges(self, row: Conversation, file_index: int) -> list[Exchange]:
        if any(answer is None for _, answer in row.pairs):
            raise InputError(
                f"{self._annotation_files[file_index]} has questions without answers, as in a test split. "
                "Use a split that has answers."
            )
        if row.media_paths not in self._clips:
            self._clips[row.media_paths] = self._find_file(
                [self._media_directory / name for name in row.media_paths]
            )
        clip = self._clips[row.media_paths]
        if clip is None:
            return []
        return [
            ((clip,) if index == 0 else (), question, answer or "")
            for index, (question, answer) in enumerate(row.pairs)
        ]

    def _build_document_exchanges(self, row: Document, file_index: int) -> list[Exchange]:
        """Build one exchange for each image that exists, whose answer is the text up to the next image."""
        directories = self._get_image_directories(file_index)
        files_by_sentence: dict[int, tuple[str, ...]] = {}
        for sentence_index, name in row.images:
            file = self._find_file([directory / name for directory in directories])
            if file:
                files_by_sentence[sentence_index] = (*files_by_sentence.get(sentence_index, ()), file)
        spans = itertools.pairwise([*files_by_sentence, len(row.sentences)])
        return [(files_by_sentence[start], "", " ".join(row.sentences[start:end])) for start, end in spans]

    def _find_image_directories(self, file_index: int) -> list[Path]:
        """Return the directories in which MMC4's download_images.py may have put a shard's images.

        They are `media` and its subdirectories that are named after the shard's file, or after the shard's
        index in the range that was downloaded.
        """
        shard = self._annotation_files[file_index]
        names = [f"{shard.name.partition('.')[0]}_images"]
        for number in _parse_shard_numbers([shard]):
            names += [str(number), str(number - self._first_shard_number)]
        directories = (self._media_directory / name for name in dict.fromkeys(names))
        return [
            self._media_directory,
            *(path for path in directories if self._listing_cache.exists(str(path))),
        ]

    def _find_file(self, candidates: Sequence[Path]) -> str | None:
        return next(filter(self._listing_cache.exists, map(str, candidates)), None)


def _parse_shard_numbers(files: Sequence[Path]) -> list[int]:
    matches = (re.search(r"shard_(\d+)", file.name) for file in files)
    return [int(match[1]) for match in matches if match]


def _sample_indices(row_count: int, limit: int | None, seed: int) -> Iterator[int]:
    """Yield every index once: a random sample of `limit`, then the rest, shuffled, as replacements."""
    if limit is None or row_count <= limit:
        yield from range(row_count)
        return
    rng = random.Random(seed)
    sample = rng.sample(range(row_count), limit)
    yield from sample
    replacements = array("q", itertools.filterfalse(set(sample).__contains__, range(row_count)))
    rng.shuffle(replacements)
    yield from replacements
