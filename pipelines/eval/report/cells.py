"""The table and cell types that every output format shows."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class NumericCell:
    """A number, with an optional confidence interval and p-value. A difference is shown with its sign."""

    value: float
    decimals: int = 0
    interval: Sequence[float] | None = None
    p_value: float | None = None
    is_difference: bool = False
    adjusted_p_value: float | None = None
    verdict: str | None = None
    """`better`, `worse` or `equal`, followed by `*` if the difference is significant."""

    def format_parts(self) -> list[str]:
        """Return the formatted value, followed by those of its interval, p-values and verdict that it has."""
        parts = [f"{self.value:{'+' * self.is_difference},.{self.decimals}f}"]
        if self.interval:
            parts.append("[{:.{n}f}, {:.{n}f}]".format(*self.interval, n=self.decimals - 1))
        if self.p_value is not None:
            parts.append(_format_p_value(self.p_value))
        if self.adjusted_p_value is not None:
            parts.append(f"Holm {_format_p_value(self.adjusted_p_value)}")
        if self.verdict:
            parts.append(self.verdict)
        return parts


def _format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"


Cell = NumericCell | str | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    """A titled table whose rows all have the same column titles as keys."""

    title: str
    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    is_headline: bool = False
    """Whether the page shows it before the episodes."""
    statements: list[str] = field(default_factory=list)
    """Sentences that are shown before the rows."""
    definitions: dict[str, str] = field(default_factory=dict)
    """The definitions of columns, by title. A LaTeX caption omits them."""

    @property
    def columns(self) -> dict[str, bool]:
        """Whether each non-empty column is numeric, by title."""
        cells = {title: [row[title] for row in self.rows if row[title] is not None] for title in self.rows[0]}
        return {
            title: any(isinstance(cell, NumericCell) for cell in column)
            for title, column in cells.items()
            if column
        }
