"""Reports a running stage's progress on the terminal, and its metrics to MLflow."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from rich import progress as bars
from rich.console import Console

from infra.cancellation import raise_if_cancelled

if TYPE_CHECKING:
    from infra.tracking.tracker import StageLog

LOG_INTERVAL_SECONDS = 60.0
"""The interval between progress lines where no bar is animated, such as in a log file."""

logger = logging.getLogger(__name__)

console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Progress:
    """The progress of the stage `name`. A stage that `is_concurrent` with others prints lines, not a bar.

    `on_update` receives the completed count, the total, their unit and the remaining seconds, if known.
    """

    def __init__(
        self,
        name: str,
        stage_log: "StageLog",
        is_concurrent: bool = False,
        on_update: Callable[[int, int, str, float | None], None] = lambda *_: None,
    ) -> None:
        self._name = name
        self._on_update = on_update
        self._is_concurrent = is_concurrent
        self.log_metrics = stage_log.log_metrics
        self.log_artifact = stage_log.log_artifact

    @contextmanager
    def show_bar(self, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Show a bar of `total` items of `unit`, and yield a function that takes the completed count."""
        display = bars.Progress(
            "{task.description:<15}",
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            unit,
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
            console=console,
            transient=console.is_terminal,  # On a terminal, the stage's summary replaces the bar.
        )
        with nullcontext() if self._is_concurrent else display:
            task = display.add_task(self._name, total=total)
            self._on_update(0, total, unit, None)
            last_log_time = time.monotonic()
            prints_lines = self._is_concurrent or not console.is_terminal

            def update_progress(completed_count: int) -> None:
                nonlocal last_log_time
                display.update(task, completed=min(completed_count, total))
                self._on_update(min(completed_count, total), total, unit, display.tasks[0].time_remaining)
                raise_if_cancelled()
                if prints_lines and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                    last_log_time = time.monotonic()
                    logger.info("%-15s %s %s", self._name, f"{completed_count:,}/{total:,}", unit)

            yield update_progress
