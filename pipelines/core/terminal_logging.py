"""Prints the packages' log records on standard error."""

import logging

from infra.log_handlers import add_package_log_handler
from pipelines.core.progress import console


class TerminalHandler(logging.Handler):
    """Prints each message as plain text on the console, which redraws any progress bar below it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            console.print(self.format(record))
        except Exception:
            self.handleError(record)


_terminal_handler = TerminalHandler()


def install_terminal_handler() -> None:
    """Print records of level INFO and above on the current `sys.stderr`. A repeated call has no effect."""
    add_package_log_handler(_terminal_handler)
