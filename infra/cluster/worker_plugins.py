"""Makes the driver's plugins importable on Ray's workers."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from prospect.plugin_sources import copy_plugins
from prospect.plugins import DIRECTORY_VARIABLE, TRUST_VARIABLE, get_plugin_directory

JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""The environment variable in which Ray gives a submitted job's driver the job's runtime environment."""


def add_plugin_setup(setup_hook: Callable[[], None], is_local: bool) -> Callable[[], None]:
    """Return a worker setup hook that calls `setup_hook`, and lets the worker load the driver's plugins.

    If `is_local`, the workers run on this machine and also search the directories that the driver searches.
    """
    variables = {TRUST_VARIABLE: "*"}  # The driver has checked every card that it passes to a worker.
    search_directories = []
    if is_local:
        variables[DIRECTORY_VARIABLE] = str(get_plugin_directory())
        search_directories = [str(Path(entry).absolute()) for entry in sys.path]

    # A nested function is pickled by value, so it also runs on a node that lacks this package.
    def set_up_worker() -> None:
        setup_hook()
        os.environ.update(variables)
        sys.path.extend([directory for directory in search_directories if directory not in sys.path])

    return set_up_worker


def stage_plugin_upload(staging_directory: Path) -> dict[str, str]:
    """Copy the plugins to `staging_directory`, and return the runtime environment that uploads it.

    The result is empty if there are no plugins, or if this is a job that has uploaded its own code.
    """
    job_environment = json.loads(os.environ.get(JOB_CONFIG_VARIABLE, "{}")).get("runtime_env") or {}
    if job_environment.get("working_dir") or not copy_plugins(staging_directory):
        return {}
    return {"working_dir": str(staging_directory)}
