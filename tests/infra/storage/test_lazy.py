import pickle
import subprocess
import sys

import psutil
import pytest

from infra.storage.lazy import LazySequence, chain_lazily, group_lazily, sort_lazily, spill_to_disk

WORDS = ["a", "", "é" * 9000, "d", "e"]


@pytest.mark.parametrize(
    "build_sequence",
    [
        spill_to_disk,
        lambda words: LazySequence(str, words),
        lambda words: chain_lazily([[], words[:2], [], words[2:], []]),
    ],
    ids=["spilled", "lazy", "chained"],
)
def test_lazy_sequence_indexed_or_pickled_behaves_as_list(build_sequence):
    words = build_sequence(WORDS)
    assert len(words) == 5
    assert list(words) == WORDS
    assert words[-1] == "e"
    assert list(words[1:][::2]) == WORDS[1::2]
    assert pickle.loads(pickle.dumps(words[2:4])) == WORDS[2:4]
    with pytest.raises(IndexError):
        words[5]


def test_sort_and_group_equal_keys_preserve_order():
    assert list(sort_lazily(spill_to_disk(WORDS), len)) == sorted(WORDS, key=len)
    groups = {size: list(group) for size, group in group_lazily(spill_to_disk(WORDS), len).items()}
    assert list(groups.items()) == [(1, ["a", "d", "e"]), (0, [""]), (9000, [WORDS[2]])]


def test_spill_to_disk_last_reference_deleted_closes_file():
    initial_fd_count = psutil.Process().num_fds()
    tail = spill_to_disk(WORDS)[3:]
    assert list(tail) == WORDS[3:]
    assert psutil.Process().num_fds() == initial_fd_count + 1
    del tail
    assert psutil.Process().num_fds() == initial_fd_count


def test_spill_to_disk_write_failure_raises_error_naming_directory(tmp_path):
    script = f"""
import resource, tempfile
from infra.storage.lazy import spill_to_disk
from prospect.errors import StorageError
tempfile.tempdir = {str(tmp_path)!r}
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    spill_to_disk(range(100_000))
except StorageError as error:
    print(error)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == (f"Cannot write {tmp_path}: File too large.\n", "")
