"""Reading users' files, with errors that name the file and the cause."""

import functools
import gzip
import hashlib
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from prospect.errors import InputError, format_bullets

T = TypeVar("T")

MAX_TEXT_LENGTH = 2**32
BLOCK_LENGTH = 2**26
MAX_COMPRESSION_RATIO = 300
"""Applies to gzipped text after its first `BLOCK_LENGTH` characters. Real datasets stay under 50."""
LFS_POINTER_PREFIX = b"version https://git-lfs"
"""The first bytes of a Git LFS pointer file."""


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`, which is decompressed if its name ends in `.gz`."""
    return "".join(read_blocks(path, BLOCK_LENGTH))


def read_text_prefix(path: Path) -> str:
    """Return the beginning of the text of `path`, which is enough to detect its format."""
    return next(read_blocks(path, 2**16), "").lstrip()


def read_blocks(path: Path, size: int) -> Iterator[str]:
    """Yield the text of `path` in blocks of `size` characters. Raises `InputError` if it is unreadable."""
    try:
        with path.open("rb") as file:
            _reject_lfs_header(path, file.peek(len(LFS_POINTER_PREFIX)))
            stream = gzip.GzipFile(fileobj=file) if path.suffix.lower() == ".gz" else file
            text = io.TextIOWrapper(stream, "utf-8-sig")
            length = 0
            while block := text.read(size):
                length += len(block)
                if length > min(MAX_TEXT_LENGTH, BLOCK_LENGTH + MAX_COMPRESSION_RATIO * file.tell()):
                    raise InputError(
                        f"{path} holds over 4 GiB of text, or expands over {MAX_COMPRESSION_RATIO} times."
                    )
                yield block
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except EOFError:
        raise InputError(f"{path} is truncated. Download or copy it again.") from None
    except (OSError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def reject_lfs_pointer(path: Path) -> None:
    """Raise `InputError` if `path` is a Git LFS pointer. Call this before a library reads a binary file."""
    if path.is_file():
        with path.open("rb", len(LFS_POINTER_PREFIX)) as file:
            _reject_lfs_header(path, file.read(len(LFS_POINTER_PREFIX)))


def _reject_lfs_header(path: Path, header: bytes) -> None:
    if header.startswith(LFS_POINTER_PREFIX):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def read_json(path: Path, schema: Any) -> Any:
    """Return the JSON content of `path`, validated as the type `schema`. Raises `InputError`."""
    return parse_json(TypeAdapter(schema), read_text(path), path)


def is_json_lines(path: Path) -> bool:
    """Return whether `path` has a `.jsonl` suffix, which another suffix may follow."""
    return ".jsonl" in map(str.lower, path.suffixes)


def read_json_lines(path: Path, schema: type[T]) -> Iterator[T]:
    """Yield each non-blank line of `path`, validated as the type `schema`. Raises `InputError`."""
    adapter = TypeAdapter(schema)
    is_empty = True
    for line_number, line in enumerate(_read_lines(path), 1):
        if line.strip():
            yield parse_json(adapter, line, f"Line {line_number} of {path}")
            is_empty = False
    if is_empty:
        raise InputError(f"{path} is empty.")


def _read_lines(path: Path) -> Iterator[str]:
    pieces = []
    for block in read_blocks(path, 2**18):
        line_end, *line_starts = block.split("\n")
        pieces.append(line_end)
        for line_start in line_starts:
            yield "".join(pieces)
            pieces = [line_start]
    yield "".join(pieces)


def parse_json(adapter: TypeAdapter[T], text: str, origin: object, context: object = None) -> T:
    """Returns `text` validated by `adapter` in `context`. Raises `InputError`, naming `origin`."""
    try:
        return adapter.validate_python(
            json.loads(text, object_pairs_hook=build_unique_mapping), context=context
        )
    except ValidationError as error:
        for problem in error.errors():
            if problem["loc"] == ("format",) and isinstance(problem["input"], int):
                raise InputError(
                    f"{origin} has format version {problem['input']}, from a newer release. Upgrade prospect."
                ) from None
        problems = []
        for problem in error.errors():
            location = ".".join(map(str, problem["loc"])) or "the top level"
            problems.append(f"{location}: {problem['msg']}")
        raise InputError(f"{origin} is not in the expected format:{format_bullets(problems, 3)}") from None
    except RecursionError:
        raise InputError(f"{origin} is nested about a thousand levels deep, or more.") from None
    except json.JSONDecodeError as error:
        is_truncated = error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+-]*\s*", text[error.pos :])
        symptom = "is truncated" if is_truncated else "is not valid JSON"
        raise InputError(f"{origin} {symptom}: {error}.") from None
    except ValueError as error:
        raise InputError(f"{origin} cannot be read: {error}.") from None


def build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return `pairs` as a dictionary, for `object_pairs_hook`. Raises `ValueError` for a duplicate key."""
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return mapping


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of `path`. It is cached until the file's metadata changes."""
    status = path.stat()
    change_time = getattr(status, "st_ctime_ns", None)  # `cp -p` restores the modification time. S3 has none.
    return _hash_file_cached(path, status.st_size, status.st_mtime_ns, status.st_ino, change_time)


@functools.cache
def _hash_file_cached(path: Path, *_version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
