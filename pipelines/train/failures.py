"""Separates the worker exceptions that a restart would repeat from those that it may not."""

import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from torch import distributed

from prospect.errors import ProspectError

logger = logging.getLogger(__name__)

PATH_ERRORS = FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError
"""The operating system errors that do not indicate an outage."""
NETWORK_PACKAGES = frozenset({"boto3", "botocore", "grpc", "httpx", "ray", "requests", "urllib3"})
TRANSIENT_PATTERN = re.compile(
    r"\b(gloo|nccl|ECC)\b|connection (closed|reset|refused)|broken pipe|timed out"
    r"|CUDA (driver )?error(?!: device-side assert)",
    re.IGNORECASE,
)
"""torch reports a lost peer and a faulty GPU as `RuntimeError`."""


@contextmanager
def translate_repeatable_errors() -> Iterator[None]:
    """Raise an exception that is not transient as a `ProspectError`, which ends the stage without a restart.

    Training is deterministic, so only the network, storage, hardware and other processes can behave
    differently in another attempt. The traceback goes to the worker's log.
    """
    try:
        yield
    except ProspectError:
        raise
    except Exception as error:
        if is_transient(error):
            raise
        logger.exception("Training failed.")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        location = f"{frame.filename}:{frame.lineno}"
        raise ProspectError(
            f"Training raised {type(error).__name__} at {location}: {str(error).strip().rstrip('.')}. "
            "It was not restarted, because the error would repeat."
        ) from None


def is_transient(error: BaseException) -> bool:
    """Return whether `error`, or an exception that explicitly caused it, may not occur in another attempt."""
    if isinstance(error, OSError):
        return not isinstance(error, PATH_ERRORS)
    return (
        isinstance(error, distributed.DistError | EOFError)
        or type(error).__module__.partition(".")[0] in NETWORK_PACKAGES
        or (isinstance(error, RuntimeError) and TRANSIENT_PATTERN.search(str(error)) is not None)
        or (error.__cause__ is not None and is_transient(error.__cause__))
    )
