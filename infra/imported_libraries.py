"""Applies the defaults of `infra` to libraries that a script or a notebook imported before it."""

import os
import sys

IMPORT_TIME_SWITCHES = {
    "HF_HUB_DISABLE_TELEMETRY": ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY"),
    "RAY_ENABLE_AUTO_CONNECT": ("ray._private.auto_init_hook", "enable_auto_connect"),
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": ("ray._private.ray_constants", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": ("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"),
}
"""The module and the attribute in which a library stores each variable when it is imported.

MLflow's and Ray's telemetry switches are read on use.
"""


def update_imported_libraries() -> None:
    """Copy each of `IMPORT_TIME_SWITCHES` that is 0 or 1 to its module, if that is already imported."""
    for variable, (module_name, attribute) in IMPORT_TIME_SWITCHES.items():
        if module_name in sys.modules and os.environ.get(variable) in ("0", "1"):
            setattr(sys.modules[module_name], attribute, os.environ[variable] == "1")
