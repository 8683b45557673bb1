"""Detects the `train` extra, which an installation that only serves does not have."""

import importlib.util

from prospect.errors import InputError

RENDERING_MODULES = "av", "moderngl", "trimesh", "scipy"
TRAINING_MODULES = "ray", "deepspeed", "mlflow", "peft", *RENDERING_MODULES
"""The modules of the `train` extra."""
INSTALL_ADVICE = "In a checkout of the project: pip install '.[train]'"


def find_missing_modules(*modules: str) -> list[str]:
    """Return those of `modules` that are not installed, without importing any."""
    return [name for name in modules if not importlib.util.find_spec(name)]


def require_training(*modules: str) -> None:
    """Raise `InputError` if any of `modules`, by default `TRAINING_MODULES`, is missing."""
    missing_modules = find_missing_modules(*(modules or TRAINING_MODULES))
    if missing_modules:
        raise InputError(
            f"This needs the `train` extra, and {', '.join(missing_modules)} cannot be found. "
            + INSTALL_ADVICE
        )
