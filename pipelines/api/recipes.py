"""Runs a recipe in this process, as `prospect run` does."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, TypedDict, cast

from prospect.errors import InputError


class RunSummary(TypedDict):
    """The content of a root's `summary.json`. Each dictionary is keyed by stage name."""

    checkpoint: str | None
    """The directory of the last checkpoint."""
    outputs: dict[str, str]
    """The directory of each stage's output."""
    evals: dict[str, Any]
    """The metrics of each evaluation."""
    seconds: dict[str, float]
    out_of_date: list[str]
    """The stages whose listed output was made with other settings or inputs."""


def run_recipe(
    recipe: str | Path,
    out: str | Path,
    overrides: Mapping[str, object] | Sequence[str] = (),
    *,
    variants: Sequence[str] = (),
    only: str | None = None,
    stale: Literal["keep", "redo"] | None = None,
    remake: Sequence[str] = (),
) -> RunSummary:
    """Run or resume `recipe`, and return the summary that `prospect run --json` prints.

    Call it from the main thread. A private Ray instance, once started, serves later calls too.

    Args:
        recipe: The name of a packaged recipe, or the path of a YAML file.
        out: The root: a directory or an `s3://` prefix.
        overrides: Values by dotted key, as in `{"stages.train1.steps": 10}`, or `KEY=VALUE` strings.
        variants: The variants to apply, in order.
        only: The only stage to run, on the outputs of earlier stages.
        stale: Whether to reuse or recompute outputs that other source code wrote. By default, an error.
        remake: The stages to run again in a new directory if their finished output is unusable.
    """
    from infra.storage.paths import resolve_path
    from pipelines.core.terminal_logging import install_terminal_handler
    from pipelines.orchestration.launch import launch_recipe, load_recipe_with_variants

    if stale not in (None, "keep", "redo"):
        raise InputError(f"`stale` must be 'keep', 'redo' or None, not {stale!r}.")
    if isinstance(overrides, Mapping):
        overrides = [_format_override(key, value) for key, value in overrides.items()]
    loaded_recipe = load_recipe_with_variants(str(recipe), _wrap_string(overrides), _wrap_string(variants))
    if not logging.getLogger("pipelines").hasHandlers():  # Otherwise the program configures logging itself.
        install_terminal_handler()
    summary = launch_recipe(loaded_recipe, resolve_path(str(out)), only, stale, _wrap_string(remake))
    return cast(RunSummary, summary)


def _format_override(key: str, value: object) -> str:
    """Return `KEY=VALUE`, with the value in JSON, which is valid YAML."""

    def convert_value(element: Any) -> object:
        if isinstance(element, PurePath):
            return str(element)
        if hasattr(element, "tolist"):  # A NumPy scalar or array.
            return element.tolist()
        raise InputError(f"The override of {key} has a {type(element).__name__}, which a recipe cannot hold.")

    return f"{key}={json.dumps(value, ensure_ascii=False, default=convert_value)}"


def _wrap_string(values: Sequence[str]) -> list[str]:
    """A single string is also a `Sequence[str]`, of its characters."""
    return [values] if isinstance(values, str) else list(values)
