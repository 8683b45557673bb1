"""Height correction for scoring an episode on a different simulator from the one that recorded it.

Habitat's navmesh lies up to 0.2 m above the visible floor, which the built-in simulator uses. Every
metric is a 3D distance, so that offset would count as an error of the agent.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from navigation.episodes import Episode
from navigation.geometry import Point
from navigation.simulators import Simulator, is_builtin

HEIGHT_TOLERANCE = 1e-4
"""Height differences below this many metres are float32 rounding errors."""


def align_to_floor(
    simulator: Simulator, episode: Episode, positions: Sequence[Point]
) -> tuple[Episode, list[Point]]:
    """Return `episode` and the agent's `positions` at the floor heights of `simulator`'s loaded scene.

    Only goals, `locations` and positions move, and only vertically. On Habitat, an episode that Habitat
    recorded is never changed, so benchmarks keep their official values.
    """
    if is_builtin(simulator.name) or _has_builtin_heights(episode):
        (start,) = simulator.project_to_floor([episode.start[:3]])
        if abs(start[1] - episode.start[1]) > HEIGHT_TOLERANCE:
            goals = tuple(simulator.project_to_floor(episode.goals))
            locations = tuple(simulator.project_to_floor(episode.locations))
            return replace(episode, goals=goals, locations=locations), simulator.project_to_floor(positions)
    return episode, list(positions)


def has_foreign_heights(simulator_name: str, episodes: Iterable[Episode]) -> bool:
    """Return whether any of `episodes` has the floor heights of the other back end than `simulator_name`.

    This does not load a scene.
    """
    return any(_has_builtin_heights(episode) != is_builtin(simulator_name) for episode in episodes)


def _has_builtin_heights(episode: Episode) -> bool:
    """The built-in floor is level and rounded to centimetres. Navmesh heights are arbitrary floats."""
    height = episode.start[1]
    points = (*episode.goals, *episode.locations)
    return height == round(height, 2) and all(point[1] == height for point in points)
