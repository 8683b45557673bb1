"""Paths that are either local or `s3://` URLs."""

import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, cast

from prospect.errors import InputError

if TYPE_CHECKING:
    from infra.storage.s3 import S3Path

S3 = "s3://"


CREDENTIALS_PATTERN = re.compile(r"://[^/\s:@]*(:\S*)?@")
"""Matches a user name or a password in a URL."""


def resolve_path(text: str | Path, base: Path = Path()) -> Path:
    """Return `text` as an absolute path or an S3 path. A relative path is resolved against `base`.

    Raises `InputError` if `text` is a URL of another scheme or contains credentials.
    """
    scheme, is_url, bucket_and_key = str(text).partition("://")
    if not is_url:
        return _make_absolute(Path(text).expanduser(), base)
    reject_credentials(str(text))
    # MLflow would truncate an artifact URL at ? or #.
    if scheme != "s3" or not re.fullmatch(r"[\w.-]+(/[^?#]*)?", bucket_and_key):
        raise InputError(f"{text} is neither a path nor s3://BUCKET/PREFIX, which may not contain ? or #.")
    return parse_path(str(text))


def parse_path(text: str) -> Path:
    """Return the local or S3 path whose `str` is `text`, without validating it."""
    if not text.startswith(S3):
        return Path(text)
    from infra.storage.s3 import S3Path  # boto3 is slow to import.

    return cast(Path, S3Path(PurePosixPath("/", text.removeprefix(S3))))


def reject_credentials(text: str) -> None:
    """Raise `InputError` if `text` contains a URL with credentials, which would reach logs and manifests.

    The error message does not repeat the URL.
    """
    if CREDENTIALS_PATTERN.search(text):
        raise InputError("A URL must not hold credentials. Set AWS_PROFILE or the AWS key variables.")


def _make_absolute(path: Path, base: Path) -> Path:
    if path.is_absolute():
        return path
    return base / path if get_s3_path(base) else (base / path).absolute()


def get_s3_path(path: Path) -> "S3Path | None":
    """Return `path` typed as an `S3Path`, or None if it is local."""
    return None if isinstance(path, Path) else path
