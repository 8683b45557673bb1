"""The metrics that a report shows: their titles, units, directions and definitions."""

from typing import NamedTuple


class MetricDefinition(NamedTuple):
    """How a metric is shown. A distance is in metres, and better if lower. The others are fractions."""

    title: str
    full_name: str
    description: str
    is_distance: bool = False

    def format_definition(self) -> str:
        """Return the metric's full name, definition, unit and direction."""
        unit, direction = ("metres", "Lower") if self.is_distance else ("percent", "Higher")
        return f"{self.full_name}, in {unit}: {self.description}. {direction} is better."


METRIC_DEFINITIONS = {
    "ne": MetricDefinition(
        "NE",
        "Navigation error",
        "the geodesic distance from the final position to the goal",
        is_distance=True,
    ),
    "osr": MetricDefinition(
        "OSR", "Oracle success rate", "episodes that came within the success distance at any step"
    ),
    "sr": MetricDefinition("SR", "Success rate", "episodes that ended with STOP within the success distance"),
    "spl": MetricDefinition(
        "SPL", "Success weighted by path length", "success times the shortest path's length over the agent's"
    ),
    "ndtw": MetricDefinition(
        "nDTW", "Normalised dynamic time warping", "how closely the path follows the reference path"
    ),
}
"""The columns of the paper's Table I."""
