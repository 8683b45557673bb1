"""Formats tables as text. Every format escapes user text, so that it is never interpreted as markup."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from pipelines.eval.report.cells import Cell, NumericCell, Table

MAX_WRAPPED_ROW_COUNT = 300
"""Largest table that rich wraps to the terminal's width, which takes a millisecond per row."""
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They could continue the \\ before a row.
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def print_tables(tables: Sequence[Table]) -> None:
    """Print `tables` to standard output."""
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 240
    for table in tables:
        console.print(Text(table.title, "bold"))
        for statement in table.statements:
            console.print(_sanitize_line(statement), soft_wrap=True)
        if len(table.rows) > MAX_WRAPPED_ROW_COUNT:
            console.file.writelines(_format_plain_rows(table))
        else:
            console.print(_build_rich_table(table))
        for note in [*_format_definitions(table), *table.notes]:
            console.print(_sanitize_line(note), soft_wrap=True)
        console.print()


def _format_definitions(table: Table) -> list[str]:
    return [f"{title}: {definition}" for title, definition in table.definitions.items()]


def _build_rich_table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    columns = table.columns
    for title, is_numeric in columns.items():
        grid.add_column(title, justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        cells = []
        for title in columns:
            value, *qualifiers = _format_cell_parts(row[title])
            cells.append(Text.assemble(value, *((f"\n{part}", "dim") for part in qualifiers)))
        grid.add_row(*cells)
    return grid


def _format_plain_rows(table: Table) -> Iterator[str]:
    """Return one line per row, without wrapping."""
    columns = []
    for title, is_numeric in table.columns.items():
        cells = [title, *(" ".join(_format_cell_parts(row[title])) for row in table.rows)]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return ("  ".join(cells).rstrip() + "\n" for cells in zip(*columns, strict=True))


def format_markdown(tables: Sequence[Table]) -> str:
    """Return `tables` as GitHub-flavoured Markdown."""

    def escape_text(text: str) -> str:
        text = re.sub(r"[\\`*_\[\]|~$#@]|:(?=//)|(?<=www)\.|^[-+]", r"\\\g<0>", _sanitize_line(text))
        return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def format_cell(content: Cell) -> str:
        return escape_text(content) if isinstance(content, str) else " ".join(_format_cell_parts(content))

    blocks = []
    for table in tables:
        columns = table.columns
        lines = [list(columns), ["--:" if is_numeric else "---" for is_numeric in columns.values()]]
        lines += [[format_cell(row[title]) for title in columns] for row in table.rows]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        definitions = "\n".join(f"- {escape_text(line)}" for line in _format_definitions(table))
        blocks += [f"## {table.title}", *map(escape_text, table.statements), grid]
        blocks += filter(None, [definitions, *map(escape_text, table.notes)])
    return "\n\n".join(blocks) + "\n"


def format_latex(tables: Sequence[Table]) -> str:
    """Return `tables` as LaTeX `table*` environments that use booktabs."""

    def format_cell(content: Cell) -> str:
        first, *rest = (part.translate(LATEX_ESCAPES) for part in _format_cell_parts(content))
        if isinstance(content, NumericCell):
            first, *rest = (part.replace("-", "$-$") for part in (first, *rest))
        return rf"{first} {{\scriptsize {' '.join(rest)}}}" if rest else first

    lines = [r"% Needs \usepackage{booktabs}. Hindi and Telugu need XeLaTeX or LuaLaTeX, and a font."]
    for table in tables:
        columns = table.columns
        caption = format_cell(" ".join([f"{table.title}.", *table.statements, *table.notes]))
        alignment = "".join("r" if is_numeric else "l" for is_numeric in columns.values())
        lines += ["", r"\begin{table*}", r"\centering", rf"\caption{{{caption}}}"]
        lines += [
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            " & ".join(columns) + r" \\",
            r"\midrule",
        ]
        lines += [" & ".join(format_cell(row[title]) for title in columns) + r" \\" for row in table.rows]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table*}"]
    return "\n".join(lines) + "\n"


def format_csv(tables: Sequence[Table]) -> str:
    """Return all `tables` as one CSV table with unrounded numbers. Its first column names each row's
    table.
    """
    records = []
    for table in tables:
        for row in table.rows:
            record: dict[str, object] = {"Table": table.title}
            for title, content in row.items():
                if isinstance(content, NumericCell):
                    record[title] = content.value
                    if content.interval:
                        record[f"{title} low"], record[f"{title} high"] = content.interval
                    if content.p_value is not None:
                        record[f"{title} p"] = content.p_value
                    if content.verdict:
                        record[f"{title} adjusted p"] = content.adjusted_p_value
                        record[f"{title} verdict"] = content.verdict
                elif content is not None:  # Escape text that a spreadsheet would evaluate as a formula.
                    record[title] = re.sub(r"^(?=\s*[=+\-@]|[\t\r])", "'", content)
            records.append(record)
    text = io.StringIO()
    text.write("\ufeff")  # Without it, Excel does not read UTF-8.
    writer = csv.DictWriter(text, list({title: None for record in records for title in record}))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FORMATS: dict[str, Callable[[Sequence[Table]], str]] = {
    ".md": format_markdown,
    ".tex": format_latex,
    ".csv": format_csv,
}


def _format_cell_parts(content: Cell) -> list[str]:
    if isinstance(content, NumericCell):
        return content.format_parts()
    return ["-" if content is None else _sanitize_line(content)]


def _sanitize_line(text: str) -> str:
    """Replace line breaks and terminal control characters in `text` with single spaces."""
    return re.sub(r"[\x00-\x20\x7f-\x9f\u2028\u2029]+", " ", text).strip()
