"""Parquet with page checksums, which every read verifies."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from infra.storage.checksummed import read_checksummed_file
from infra.storage.files import translate_read_errors, write_atomically, write_bytes
from prospect.errors import CorruptFileError, ProspectError, StorageError

ROW_GROUP_SIZE = 2048
WRITER_OPTIONS = {"compression": "zstd", "write_page_checksum": True}
OUT_OF_MEMORY = re.compile(r"bad_alloc|alloc(ation)? (error|fail)|(not enough|out of) memory", re.IGNORECASE)
"""Codecs and Thrift report a failed allocation as an `OSError` without an `errno`."""


def serialize_table(table: pa.Table) -> bytes:
    """Return `table` as the bytes of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, **WRITER_OPTIONS)
    return sink.getvalue().to_pybytes()


def write_table(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` atomically."""
    write_bytes(path, serialize_table(table))


def write_table_batches(path: Path, batches: Sequence[pa.Table]) -> None:
    """Write `batches` to `path` as one table, without holding all of it in memory.

    The file's bytes do not depend on the batch boundaries.
    """
    buffered_rows = batches[0][:0]
    with (
        write_atomically(path) as temporary_path,
        pq.ParquetWriter(temporary_path, buffered_rows.schema, **WRITER_OPTIONS) as writer,
    ):
        for batch in batches:
            buffered_rows = pa.concat_tables([buffered_rows, batch])
            while len(buffered_rows) > ROW_GROUP_SIZE:
                writer.write_table(buffered_rows[:ROW_GROUP_SIZE].combine_chunks())
                buffered_rows = buffered_rows[ROW_GROUP_SIZE:]
        writer.write_table(buffered_rows.combine_chunks())


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """Return `columns` (by default, all) of the table at `path`.

    Raises `CorruptFileError` if it is corrupt.
    """
    with translate_parquet_errors(path):
        return open_parquet(pa.BufferReader(read_checksummed_file(path))).read(columns)


def read_table_batches(path: Path, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    """Yield `columns` of the table at `path` in batches, so that a caller holds only the rows it selects."""
    with translate_parquet_errors(path), path.open("rb") as source:
        yield from open_parquet(source).iter_batches(ROW_GROUP_SIZE, columns=columns, use_threads=False)


def open_parquet(source: object, footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """Open `source` with checksum verification. Passing its parsed `footer` avoids reading that again."""
    return pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, pre_buffer=False)


@contextmanager
def translate_parquet_errors(path: Path) -> Iterator[None]:
    """Convert errors in the block to `CorruptFileError` if the content of `path` is invalid.

    A failure of the system to read it becomes another `ProspectError`.
    """
    with translate_read_errors(path):
        try:
            yield
        except FileNotFoundError:
            raise StorageError(f"{path} no longer exists. Restore it, or run again.") from None
        except (OSError, MemoryError, pa.ArrowException, UnicodeDecodeError, IndexError) as error:
            if getattr(error, "errno", None):
                raise
            raise _classify_read_error(path, error) from None


def _classify_read_error(path: Path, error: Exception) -> ProspectError:
    cause = str(error).strip()
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(cause):
        return ProspectError(f"Out of memory while reading {path}. Free some memory, and run again.")
    is_io_failure = isinstance(error, OSError) and type(error) is not OSError  # Such as `TimeoutError`.
    is_arrow_failure = type(error) in (pa.ArrowException, pa.ArrowCancelled, pa.ArrowCapacityError)
    # Arrow's base class reports, for example, a thread that cannot start.
    if is_io_failure or is_arrow_failure:
        return StorageError(f"Cannot read {path}: {cause or type(error).__name__}.")
    # Row counts have no checksum, so a corrupt one gives an `IndexError`.
    return CorruptFileError(path, cause)
