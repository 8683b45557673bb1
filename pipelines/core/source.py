"""The version of the running source code, which outputs record and `prospect submit` uploads."""

import functools
import os
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prospect import __version__
from prospect.files import hash_file
from prospect.plugin_sources import PACKAGES, hash_plugin_sources
from prospect.settings import hash_json

SOURCE_ROOT = Path(__file__).parents[2]
COMMIT_VARIABLE = "PROSPECT_COMMIT"
"""The environment variable that gives submitted code, which has no `.git`, its commit."""


def hash_source(patterns: Iterable[str], plugin_modules: Iterable[str] = ()) -> str:
    """Return a digest of the source files that match `patterns`, such as `model/**/*.py`.

    It also covers the packages of `plugin_modules`, except for built-in ones.
    Raises `FileNotFoundError` if a pattern matches no file.
    """
    files = []
    for pattern in patterns:
        matches = list(SOURCE_ROOT.glob(pattern))
        if not matches:  # After a file is moved, its edits would otherwise go unnoticed.
            raise FileNotFoundError(f"No source file matches {pattern!r} under {SOURCE_ROOT}.")
        files += matches
    files.sort()
    checksums = {str(path.relative_to(SOURCE_ROOT)): hash_file(path) for path in files}
    return hash_json(checksums | hash_plugin_sources(plugin_modules))[:8]


@functools.cache
def get_code_version() -> dict[str, str]:
    """Return the `release`, a digest of all the `source` and, if it is known, the `commit`."""
    version = {"release": __version__, "source": hash_source(f"{name}/**/*.py" for name in PACKAGES)}
    commit = os.environ.get(COMMIT_VARIABLE)
    if (SOURCE_ROOT / ".git").exists():
        describe_command = ["git", "describe", "--always", "--dirty", "--exclude=*", "--abbrev=40"]
        with suppress(FileNotFoundError):
            commit = subprocess.run(
                describe_command, cwd=SOURCE_ROOT, capture_output=True, text=True
            ).stdout.strip()
    if commit:
        version["commit"] = commit
    return version
