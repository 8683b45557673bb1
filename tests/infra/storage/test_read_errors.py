"""A failure of the system while a table is read is not reported as a corrupt file."""

import errno

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from infra.storage.tables import read_table, read_table_batches, write_table
from prospect.errors import CorruptFileError, ProspectError


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (pa.ArrowMemoryError("malloc of size 1073741824 failed"), "Out of memory"),
        (MemoryError(), "Out of memory"),
        (OSError("Couldn't deserialize thrift: std::bad_alloc"), "Out of memory"),
        (OSError("ZSTD decompression failed: Allocation error : not enough memory"), "Out of memory"),
        (pa.ArrowException("Unknown error: Failed to launch worker thread"), "Cannot read"),
        (TimeoutError(), "Cannot read"),
        (OSError(errno.ESTALE, "Stale file handle"), "Cannot read"),
    ],
)
@pytest.mark.parametrize("read", [read_table, read_table_batches])
def test_read_table_system_failure_is_not_reported_as_corruption(
    tmp_path, monkeypatch, read, error, expected_message
):
    def raise_error(*_arguments, **_options):
        raise error

    path = tmp_path / "table.parquet"
    write_table(path, pa.table({"value": [1]}))
    monkeypatch.setattr(pq, "ParquetFile", raise_error)
    with pytest.raises(ProspectError, match=expected_message) as raised:
        list(read(path, ["value"]))
    assert not isinstance(raised.value, CorruptFileError)
    assert str(path) in str(raised.value)
