"""Loads evaluation results as a table."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from prospect.errors import InputError

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@overload
def load_results(path: str | Path, *paths: str | Path, format: Literal["arrow"] = ...) -> "pa.Table": ...
@overload
def load_results(path: str | Path, *paths: str | Path, format: Literal["pandas"]) -> "pd.DataFrame": ...
def load_results(path: str | Path, *paths: str | Path, format: Literal["arrow", "pandas"] = "arrow") -> Any:
    """Return a table with one row for each episode of each result. The `result` column names the results.

    An episode that is missing from an incomplete result has no row, and a value that a result does not
    record is null.

    Args:
        path: Whatever `prospect report` reads: a root, an evaluation's or a stage's directory, or another
            codebase's result file.
        paths: More of them.
        format: `arrow` returns a `pyarrow.Table`, and `pandas` a `DataFrame`.
    """
    from pipelines.api.result_table import build_result_table
    from pipelines.core.installation import require_training
    from pipelines.eval.report.sources import read_results

    if format not in ("arrow", "pandas"):
        raise InputError(f"`format` must be 'arrow' or 'pandas', not {format!r}.")
    if format == "pandas":
        require_training("pandas")
    table = build_result_table(read_results([str(text) for text in (path, *paths)]))
    return table.to_pandas() if format == "pandas" else table
