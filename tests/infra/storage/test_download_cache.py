import os
import shutil
import subprocess
import sys

import pytest

from infra.storage import download_cache
from infra.storage.download_cache import LIMIT_VARIABLE, ensure_entry
from prospect.errors import InputError
from prospect.settings import hash_json

ENTRY_BYTES = 1000
READER_PROGRAM = """
import pathlib, sys
from infra.storage.download_cache import ensure_entry
entry = pathlib.Path(sys.argv[1])
ensure_entry(entry, 1000, lambda directory: (directory / "file").write_bytes(bytes(1000)))
print("pinned", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def three_entry_limit(monkeypatch):
    """This process pins only its latest entry."""
    monkeypatch.setenv(LIMIT_VARIABLE, str(3.5 * ENTRY_BYTES / 1e9))
    monkeypatch.setattr(download_cache, "MAX_PINNED_ENTRIES", 1)
    monkeypatch.setattr(download_cache, "_pins", type(download_cache._pins)())


def use_entries(cache_directory, names, size_bytes=ENTRY_BYTES):
    for name in names:
        # File times are too coarse to order consecutive calls, so all earlier uses move back a second.
        for path in cache_directory.iterdir():
            os.utime(path, (0, path.stat().st_mtime - 1))
        entry = cache_directory / hash_json(name)
        ensure_entry(entry, size_bytes, lambda path: (path / "file").write_bytes(bytes(ENTRY_BYTES)))


def list_cached(cache_directory):
    return "".join(name for name in "abcdef" if (cache_directory / hash_json(name) / "file").exists())


def test_ensure_entry_over_limit_evicts_least_recently_used(tmp_path):
    use_entries(tmp_path, "abcad")
    assert list_cached(tmp_path) == "acd"
    use_entries(tmp_path, "b")
    assert list_cached(tmp_path) == "abd"


def test_ensure_entry_pinned_by_another_process_is_retained_until_it_exits(tmp_path):
    command = [sys.executable, "-c", READER_PROGRAM, tmp_path / hash_json("a")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == b"pinned\n"
        use_entries(tmp_path, "bcde")
        assert list_cached(tmp_path) == "ade"
        reader.kill()
    use_entries(tmp_path, "f")
    assert list_cached(tmp_path) == "def"


def test_ensure_entry_pinned_by_this_process_may_exceed_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(download_cache, "MAX_PINNED_ENTRIES", 5)
    use_entries(tmp_path, "abcde")
    assert list_cached(tmp_path) == "abcde"


def test_ensure_entry_larger_than_free_disk_evicts_below_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1e12")
    use_entries(tmp_path, "abcd")
    assert list_cached(tmp_path) == "abcd"
    use_entries(tmp_path, "e", size_bytes=shutil.disk_usage(tmp_path).total)
    assert list_cached(tmp_path) == "e"


def test_ensure_entry_after_interrupted_download_evicts_only_its_files(tmp_path):
    def download_partially(directory):
        (directory / "file").write_bytes(bytes(ENTRY_BYTES))
        raise ConnectionError

    for name in ".upload.draft", "notes":
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(bytes(9 * ENTRY_BYTES))
    (tmp_path / "notes.lock").touch()
    with pytest.raises(ConnectionError):
        ensure_entry(tmp_path / hash_json("a"), ENTRY_BYTES, download_partially)
    use_entries(tmp_path, "bcd")
    expected_directories = {".upload.draft", "notes", *map(hash_json, "bcd")}
    assert {path.parent.name for path in tmp_path.glob("*/file")} == expected_directories


@pytest.mark.parametrize("limit", ["50GB", "-1", "nan"])
def test_ensure_entry_invalid_limit_is_rejected_and_evicts_nothing(tmp_path, monkeypatch, limit):
    use_entries(tmp_path, "ab")
    monkeypatch.setenv(LIMIT_VARIABLE, limit)
    with pytest.raises(InputError, match=f"{LIMIT_VARIABLE} must be a non-negative number"):
        use_entries(tmp_path, "c")
    assert list_cached(tmp_path) == "ab"
