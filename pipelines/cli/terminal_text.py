"""Prints stored text, such as errors and log lines, so that it cannot control the terminal."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

COLOUR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")
CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` without colour codes and with other control characters escaped."""
    text = COLOUR_PATTERN.sub("", "".join(f"{line}\n" for line in lines))
    try:
        print(CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text), end="", flush=True)
    except BrokenPipeError:  # A reader such as `head` has exited. Python would flush again at its own exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each of `rows`, with its cells padded to the width of their columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
