"""The actor that carries metrics from the training workers to the driver, and a stop request back.

`ray.train.report` cannot replace it. Each worker queues one report at most, and Ray's controller takes one
report every two seconds, so more frequent reports would stall training. Reports also end at a `UserCallback`
in the controller's process, while the progress bar and the MLflow run are in the driver's. In the other
direction Ray Train offers only an abort, which kills the workers before they can save a snapshot.
"""

from typing import NamedTuple


class MetricsReport(NamedTuple):
    """The training metrics that were logged after `step` updates."""

    step: int
    metrics: dict[str, float]


class DriverChannel:
    """The state of the actor, which runs on the driver's node for the duration of one attempt."""

    def __init__(self) -> None:
        self._reports: list[MetricsReport] = []
        self._has_progress = False
        self._is_stop_requested = False

    def add_report(self, report: MetricsReport) -> None:
        """Queue `report` for the driver."""
        self._reports.append(report)

    def pop_reports(self) -> list[MetricsReport]:
        """Remove and return the queued reports, oldest first."""
        reports = self._reports
        self._reports = []
        return reports

    def request_stop(self) -> bool:
        """Ask the workers to stop. Return whether they have completed a step, and so have state to save."""
        self._is_stop_requested = True
        return self._has_progress

    def poll_stop_request(self) -> bool:
        """Record that a step has completed, and return whether the driver has requested a stop."""
        self._has_progress = True
        return self._is_stop_requested
