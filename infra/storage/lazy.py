"""Sequences whose items are not held in memory, for workloads with hundreds of thousands of items."""

import bisect
import collections
import io
import itertools
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from infra.storage.files import translate_write_errors

T = TypeVar("T")
K = TypeVar("K")


class LazySequence(Sequence[T]):
    """A sequence whose item `i` is `build_item(keys[i])`, computed on each access. It pickles as a list."""

    def __init__(self, build_item: Callable[[Any], T], keys: Sequence[Any]) -> None:
        self._build_item = build_item
        self._keys = keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, index: Any) -> Any:
        selection = self._keys[index]
        return (
            LazySequence(self._build_item, selection)
            if isinstance(index, slice)
            else self._build_item(selection)
        )

    def __iter__(self) -> Iterator[T]:
        return map(self._build_item, self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def select_lazily(items: Sequence[T], indices: Iterable[int]) -> Sequence[T]:
    """Return a view of `items` at `indices`."""
    return LazySequence(items.__getitem__, array("q", indices))


def sort_lazily(items: Sequence[T], key: Callable[[T], Any]) -> Sequence[T]:
    """Return a stably sorted view of `items`. Only the sort keys are in memory, and only while sorting."""
    return select_lazily(items, sorted(range(len(items)), key=lambda index: key(items[index])))


def group_lazily(items: Sequence[T], key: Callable[[T], K]) -> dict[K, Sequence[T]]:
    """Return a view of `items` for each value of `key`, preserving their order."""
    groups: dict[K, array[int]] = collections.defaultdict(lambda: array("q"))
    for index, item in enumerate(items):
        groups[key(item)].append(index)
    return {name: select_lazily(items, indices) for name, indices in groups.items()}


def chain_lazily(parts: Sequence[Sequence[T]]) -> Sequence[T]:
    """Return a view of the concatenation of `parts`."""
    starts = [0, *itertools.accumulate(map(len, parts))]

    def get_item(index: int) -> T:
        part_index = bisect.bisect(starts, index) - 1
        return parts[part_index][index - starts[part_index]]

    return LazySequence(get_item, range(starts[-1]))


def spill_to_disk(items: Iterable[T]) -> Sequence[T]:
    """Return `items` as a sequence backed by an anonymous temporary file, closed with its last reference."""
    raw_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file = io.BufferedWriter(raw_file, 2**18)
    offsets = array("q", [0])

    def read_item(index: int) -> T:
        size_bytes = offsets[index + 1] - offsets[index]
        return pickle.loads(os.pread(file.fileno(), size_bytes, offsets[index]))

    weakref.finalize(read_item, raw_file.close)
    temporary_directory = Path(tempfile.gettempdir())
    for item in items:
        with translate_write_errors(temporary_directory):
            offsets.append(offsets[-1] + file.write(pickle.dumps(item)))
    with translate_write_errors(temporary_directory):
        file.flush()
    return LazySequence(read_item, range(len(offsets) - 1))
