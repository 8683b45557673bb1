"""An S3 object or prefix, with the subset of `pathlib.Path` that the pipelines use.

It uses boto3 directly, because fsspec's paths return False from `is_file` during an outage.
"""

import fnmatch
import functools
import io
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, NamedTuple

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.utils import parse_timestamp

from prospect.errors import StorageError

MAX_CONNECTION_COUNT = 32
READ_BUFFER_BYTES = 2**23
"""The size of each request that a buffered read makes."""
STREAMING_ERRORS = (
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
    exceptions.ReadTimeoutError,
)


@functools.cache
def get_s3_client() -> Any:
    """Return the process's client.

    Credentials, endpoint and attempt count come from boto3's usual settings.
    """
    session = botocore.session.get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_timestamp)
    config = Config(max_pool_connections=MAX_CONNECTION_COUNT)
    client = boto3.Session(botocore_session=session).client("s3", config=config)
    max_attempts = client.meta.config.retries["total_max_attempts"]
    client.meta.events.register_last("needs-retry.s3", functools.partial(_get_retry_delay, max_attempts))
    return client


def _parse_timestamp(text: str) -> datetime:
    """botocore's general parser takes most of the time of a listing, whose timestamps are ISO 8601."""
    return datetime.fromisoformat(text) if str(text).endswith("Z") else parse_timestamp(text)


def _get_retry_delay(
    max_attempts: int, attempts: int, response: Any, caught_exception: Any, **_: Any
) -> float | None:
    """Return the seconds to wait before the next attempt, or None to stop retrying.

    boto3's own retries share one quota, which many threads exhaust at once during an outage.
    """
    is_unreachable = isinstance(caught_exception, exceptions.ConnectionError | exceptions.HTTPClientError)
    is_unavailable = is_unreachable or (response and response[0].status_code in (500, 502, 503, 504))
    return random.uniform(0, attempts) if is_unavailable and attempts < max_attempts else None


class ObjectStatus(NamedTuple):
    """The metadata of an S3 object, with the field names of `os.stat_result`."""

    st_size: int
    st_mtime: int
    st_ino: str
    """The ETag. Like a file's inode, it changes when the object is replaced."""

    @property
    def st_mtime_ns(self) -> int:
        return self.st_mtime * 10**9


@dataclass(frozen=True, order=True)
class S3Path:
    """An `s3://` location. Methods named like those of `pathlib.Path` behave like them."""

    posix_path: PurePosixPath
    """The location in the form `/bucket/key`."""

    name = property(lambda self: self.posix_path.name)
    stem = property(lambda self: self.posix_path.stem)
    suffix = property(lambda self: self.posix_path.suffix)
    suffixes = property(lambda self: self.posix_path.suffixes)
    parent = property(lambda self: S3Path(self.posix_path.parent))
    parents = property(lambda self: [S3Path(posix_path) for posix_path in self.posix_path.parents])

    def __str__(self) -> str:
        return f"s3:/{self.posix_path}"

    as_uri = __str__

    def __truediv__(self, name: str | PurePosixPath) -> "S3Path":
        return S3Path(self.posix_path / name)

    def with_name(self, name: str) -> "S3Path":
        return S3Path(self.posix_path.with_name(name))

    def with_suffix(self, suffix: str) -> "S3Path":
        return S3Path(self.posix_path.with_suffix(suffix))

    def relative_to(self, other: "S3Path") -> PurePosixPath:
        return self.posix_path.relative_to(other.posix_path)

    def stat(self) -> ObjectStatus:
        response = self._call_client("head_object", **self._object_arguments)
        return ObjectStatus(
            response["ContentLength"], int(response["LastModified"].timestamp()), response["ETag"]
        )

    def get_age_seconds(self) -> float:
        """Return the time since the object was written by the server's clock, to within a second."""
        response = self._call_client("head_object", **self._object_arguments)
        server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        return (server_time - response["LastModified"]).total_seconds()

    def is_file(self) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._object_arguments["Key"] and self.stat())
        return False

    def is_dir(self) -> bool:
        return bool(self._call_client("list_objects_v2", **self._prefix_arguments, MaxKeys=1).get("Contents"))

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def list_objects(self, recursive: bool = False) -> dict[str, ObjectStatus | None]:
        """Return the status of each entry under this prefix by relative name.

        It is None for a subdirectory.
        """
        return dict(self.iterate_objects(recursive))

    def iterate_objects(self, recursive: bool = False) -> Iterator[tuple[str, ObjectStatus | None]]:
        """Yield the items of `list_objects`, requesting one page at a time."""
        prefix_length = len(self._prefix_arguments["Prefix"])
        delimiter = {} if recursive else {"Delimiter": "/"}
        with self._translate_errors():
            paginator = get_s3_client().get_paginator("list_objects_v2")
            for page in paginator.paginate(**self._prefix_arguments, **delimiter):
                for entry in page.get("CommonPrefixes", []):
                    yield entry["Prefix"][prefix_length:-1], None
                for entry in page.get("Contents", []):
                    if not entry["Key"].endswith("/"):  # S3 consoles write these as directory markers.
                        status = ObjectStatus(
                            entry["Size"], int(entry["LastModified"].timestamp()), entry["ETag"]
                        )
                        yield entry["Key"][prefix_length:], status

    def iterdir(self) -> Iterator["S3Path"]:
        return (self / name for name in self.list_objects())

    def glob(self, pattern: str) -> Iterator["S3Path"]:
        first_pattern, _, remaining_pattern = pattern.partition("/")
        for path in (self / name for name in fnmatch.filter(self.list_objects(), first_pattern)):
            yield from path.glob(remaining_pattern) if remaining_pattern else [path]

    def rglob(self, pattern: str) -> Iterator["S3Path"]:
        paths = (self / name for name in self.list_objects(recursive=True))
        return (path for path in paths if fnmatch.fnmatchcase(path.name, pattern))

    def open(self, mode: Literal["rb"], buffering: int = READ_BUFFER_BYTES) -> IO[bytes]:
        return io.BufferedReader(self.open_ranged(self.stat().st_size), buffering)

    def open_ranged(self, size: int) -> io.RawIOBase:
        """Return the object, of `size` bytes, as an unbuffered file that makes one request per read."""
        return _RangeReader(self.read_bytes, size)

    def read_bytes(self, **options: str) -> bytes:
        def read_body() -> bytes:
            return self._call_client("get_object", **self._object_arguments, **options)["Body"].read()

        with self._translate_errors():
            # boto3 retries a request, but not an interrupted response body.
            with suppress(*STREAMING_ERRORS):
                return read_body()
            return read_body()

    def put_bytes(self, content: bytes, **condition: str) -> str:
        """Write `content` and return the ETag.

        A failed `IfMatch` or `IfNoneMatch` raises `FileExistsError`.
        """
        return self._call_client("put_object", **self._object_arguments, Body=content, **condition)["ETag"]

    def upload_file(self, file: Path) -> None:
        """Write the local `file` to this object."""
        self._call_client("upload_file", **self._object_arguments, Filename=str(file))

    def download_file(self, file: Path) -> None:
        """Write this object to the local `file`."""
        self._call_client("download_file", **self._object_arguments, Filename=str(file))

    def rename(self, target: "S3Path") -> None:
        self._call_client("copy", **target._object_arguments, CopySource=self._object_arguments)
        self.unlink()

    def unlink(self, missing_ok: bool = True) -> None:
        self._call_client("delete_object", **self._object_arguments)

    def delete_objects(self, names: Sequence[str]) -> None:
        """Delete the objects at up to 1,000 relative paths `names` in one request."""
        bucket, prefix = self._prefix_arguments.values()
        request = {"Objects": [{"Key": prefix + name} for name in names], "Quiet": True}
        for error in self._call_client("delete_objects", Bucket=bucket, Delete=request).get("Errors", []):
            raise StorageError(f"Cannot delete s3://{bucket}/{error['Key']}: {error['Message']}")

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """Do nothing, because S3 has no directories."""

    @property
    def _object_arguments(self) -> dict[str, str]:
        bucket, _, key = str(self.posix_path)[1:].partition("/")
        return {"Bucket": bucket, "Key": key}

    @property
    def _prefix_arguments(self) -> dict[str, str]:
        bucket, key = self._object_arguments.values()
        return {"Bucket": bucket, "Prefix": key and f"{key}/"}

    def _call_client(self, operation: str, **arguments: Any) -> Any:
        with self._translate_errors():
            return getattr(get_s3_client(), operation)(**arguments)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except exceptions.NoCredentialsError:
            raise StorageError(
                f"There are no credentials for {self}. Set AWS_PROFILE or the AWS key variables, "
                "or AWS_EC2_METADATA_DISABLED=false to use the machine's role."
            ) from None
        except (exceptions.ClientError, exceptions.BotoCoreError, Boto3Error) as error:
            code = getattr(error, "response", None) and error.response.get("Error", {}).get("Code")
            if code in ("404", "NoSuchKey"):
                raise FileNotFoundError(f"{self} does not exist") from None
            if code in ("PreconditionFailed", "ConditionalRequestConflict"):
                raise FileExistsError(f"{self} was modified by another writer") from None
            raise StorageError(f"S3 failed at {self}: {error}") from None


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: Callable[..., bytes], size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        self._position = self._size if size < 0 else min(self._position + size, self._size)
        if start >= self._position:
            return b""
        return self._read_range(Range=f"bytes={start}-{self._position - 1}")

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
