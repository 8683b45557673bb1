"""Large JSON files, read one entry at a time.

The standard library parses each entry, because streaming libraries reject the `NaN` and `Infinity` that
Python writes. Invalid files raise `InputError`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from prospect.files import build_unique_mapping, read_blocks, read_json

T = TypeVar("T")

BLOCK_LENGTH = 2**18
"""Number of characters that are read at a time."""
WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
VALUE_END_PATTERN = re.compile(r"[ \t\r\n]*[,:\]}]")
DECODER = json.JSONDecoder(object_pairs_hook=build_unique_mapping)


def stream_mapping(path: Path, schema: type[T]) -> Iterator[tuple[str, T]]:
    """Yield the keys and values of the file `{KEY: VALUE, ...}`, each value validated as `schema`."""
    validate = TypeAdapter(schema).validate_python
    with _open_cursor(path, dict[str, schema]) as cursor:  # type: ignore[valid-type]
        for key in cursor.iterate_keys():
            yield key, validate(cursor.read_value())


def stream_list(path: Path, schema: type[T]) -> Iterator[T]:
    """Yield the values of the file `[VALUE, ...]`, each validated as `schema`."""
    with _open_cursor(path, list[schema]) as cursor:  # type: ignore[valid-type]
        yield from map(TypeAdapter(schema).validate_python, cursor.iterate_items())


def stream_field(path: Path, name: str, schema: type[T]) -> Iterator[T]:
    """Yield the values of the file `{name: [VALUE, ...], ...}`, each validated as `schema`."""
    Document = TypedDict("Document", {name: list[schema]})  # type: ignore[misc, valid-type]
    has_field = False
    with _open_cursor(path, Document) as cursor:
        for key in cursor.iterate_keys():
            if key == name:
                yield from map(TypeAdapter(schema).validate_python, cursor.iterate_items())
                has_field = True
            else:
                cursor.read_value()
        if not has_field:
            raise ValueError(f"{name!r} is missing")


@contextmanager
def _open_cursor(path: Path, document_schema: Any) -> Iterator["_Cursor"]:
    try:
        cursor = _Cursor(read_blocks(path, BLOCK_LENGTH))
        yield cursor
        cursor.consume_token("")
    except (ValueError, RecursionError):
        read_json(path, document_schema)  # This raises an error with the cause and its location.
        raise


class _Cursor:
    """An incremental JSON reader. Its methods raise `ValueError` for malformed text."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._buffer = ""
        self._offset = 0

    def iterate_keys(self) -> Iterator[str]:
        """Yield an object's keys. The caller must read the value after each."""
        seen_keys = set()
        for _ in self._iterate_entries("{", "}"):
            key = self.read_value()
            if not isinstance(key, str) or key in seen_keys:
                raise ValueError(f"{key!r} is not a string, or is a duplicate key")
            seen_keys.add(key)
            self.consume_token(":")
            yield key

    def iterate_items(self) -> Iterator[Any]:
        """Yield an array's values."""
        return (self.read_value() for _ in self._iterate_entries("[", "]"))

    def read_value(self) -> Any:
        self._peek_token()
        while True:
            with suppress(json.JSONDecodeError):
                value, end = DECODER.raw_decode(self._buffer, self._offset)
                if VALUE_END_PATTERN.match(self._buffer, end):  # Otherwise the block may end inside a number.
                    self._offset = end
                    return value
            if not self._extend_buffer():
                raise ValueError("a value is malformed")

    def consume_token(self, *expected_tokens: str) -> str:
        token = self._peek_token()
        if token not in expected_tokens:
            raise ValueError(f"{token!r} is unexpected")
        self._offset += len(token)
        return token

    def _iterate_entries(self, opening_token: str, closing_token: str) -> Iterator[None]:
        """Yield once before each entry, which the caller must then read."""
        self.consume_token(opening_token)
        if self._peek_token() == closing_token:
            self.consume_token(closing_token)
            return
        yield
        while self.consume_token(",", closing_token) == ",":
            yield

    def _peek_token(self) -> str:
        """Return the next character that is not whitespace, or "" at the end of the file."""
        while True:
            self._offset = WHITESPACE_PATTERN.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _extend_buffer(self) -> bool:
        """Read more text, and return whether there was any.

        The buffer doubles, so that a long value is not parsed again for every block.
        """
        unread_text = self._buffer[self._offset :]
        new_text = "".join(next(self._blocks, "") for _ in range(1 + len(unread_text) // BLOCK_LENGTH))
        self._buffer = unread_text + new_text
        self._offset = 0
        return bool(new_text)
