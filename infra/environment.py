"""Reading and temporarily overriding environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def has_cluster_address() -> bool:
    """Return whether `RAY_ADDRESS` names an existing cluster. An empty value and `local` do not."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", "local")


@contextmanager
def override_environment(**variables: str | None) -> Iterator[None]:
    """Set `variables` for the duration of the block. A value of None unsets the variable.

    Unlike `mock.patch.dict`, this never clears the environment while other threads read it.
    """
    previous_values = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous_values)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
