"""Episodes with route instructions, in a generated house or in any scene that a simulator can load."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from navigation.episodes import Episode, SolvedEpisode
from navigation.expert import Expert, ExpertSettings
from navigation.generate.houses import House
from navigation.geometry import Point, compute_bearing, compute_path_length, wrap_angle
from navigation.simulators import Simulator
from prospect.actions import Action
from prospect.errors import InputError

MIN_ROUTE_LENGTH = 2.5
MAX_ROUTE_LENGTH = 15.0
"""Limits of a route's length, in metres."""
MAX_TURNS = 60
MAX_ATTEMPTS_PER_EPISODE = 50
"""Number of routes to try per episode before the scene is rejected as too small."""


@dataclass(frozen=True)
class Route:
    """A polyline through a scene, with the phrases that describe it."""

    path: Sequence[Point]
    phrases: Sequence[str]
    """The instruction phrase for each straight segment of `path`."""

    def format_instruction(self, yaw: float) -> str:
        """Return the instruction for an agent that starts with heading `yaw`."""
        sentences = []
        for (start, end), phrase in zip(itertools.pairwise(self.path), self.phrases, strict=True):
            heading = compute_bearing(start, end)
            sentences.append(f"{_describe_turn(wrap_angle(heading - yaw))} and {phrase}.")
            yaw = heading
        return " ".join(sentences)


def _describe_turn(angle: float) -> str:
    side = "left" if angle > 0 else "right"
    degrees = abs(math.degrees(angle))
    phrases = {20: "Go straight", 60: f"Bear {side}", 120: f"Turn {side}", 180: f"Turn sharp {side}"}
    return next(phrase for limit, phrase in phrases.items() if degrees <= limit)


def sample_house_routes(house: House, rng: random.Random) -> Iterator[Route]:
    """Yield an endless sequence of routes from a random point of `house`, through doors, to a landmark."""
    while True:
        start_region, start = house.sample_start(rng)
        goal = rng.choice(house.landmarks)
        doors = (
            house.doors[start_region : goal.region_index]
            or house.doors[goal.region_index : start_region][::-1]
        )
        phrases = ["go through the door"] * len(doors) + [f"stop at the {goal.name}"]
        yield Route([start, *doors, goal.approach], phrases)


def sample_scene_routes(simulator: Simulator, rng: random.Random) -> Iterator[Route]:
    """Yield an endless sequence of routes between random points of the loaded scene's lowest floor.

    Their phrases give distances, since no landmarks are known.
    """
    points = simulator.sample_points(1000, rng.getrandbits(31))
    floor_height = sorted(y for _, y, _ in points)[len(points) // 10]
    points = [point for point in points if abs(point[1] - floor_height) < 0.5]
    while True:
        corners = simulator.find_path(rng.choice(points), rng.choice(points))
        path = corners[:1]
        for corner in corners[1:-1]:
            if min(math.dist(corner, path[-1]), math.dist(corner, corners[-1])) > 1:
                path.append(corner)
        path += corners[-1:]
        segment_lengths = [max(round(math.dist(*ends)), 1) for ends in itertools.pairwise(path)]
        phrases = [f"walk {length} metres" if length > 1 else "walk 1 metre" for length in segment_lengths]
        yield Route(path, phrases[:-1] + [f"{phrase}, then stop" for phrase in phrases[-1:]])


def make_episodes(
    simulator: Simulator, scene: str, routes: Iterable[Route], count: int, rng: random.Random
) -> list[SolvedEpisode]:
    """Return episodes for the first `count` of `routes` that the expert completes in the loaded scene.

    `scene` becomes `Episode.scene`, and `rng` draws the start headings. Raises `InputError` if fewer than
    `count` routes are usable.
    """
    episodes = []
    for route in itertools.islice(routes, MAX_ATTEMPTS_PER_EPISODE * count):
        if not MIN_ROUTE_LENGTH <= compute_path_length(route.path) <= MAX_ROUTE_LENGTH:
            continue
        solved = _solve_route(simulator, scene, route, rng)
        if solved:
            episodes.append(solved)
            if len(episodes) == count:
                return episodes
    raise InputError(
        f"{scene} has too few walkable routes of {MIN_ROUTE_LENGTH} m or more. Is it Z-up and in metres?"
    )


def _solve_route(simulator: Simulator, scene: str, route: Route, rng: random.Random) -> SolvedEpisode | None:
    path = tuple(filter(None, map(simulator.snap_point, route.path)))
    if len(path) < len(route.path):
        return None
    start = path[0]
    goal = path[-1]
    yaw = rng.uniform(-math.pi, math.pi)
    episode = Episode("", scene, route.format_instruction(yaw), (*start, yaw), (goal,), path)
    expert = Expert.start(simulator, episode, ExpertSettings())
    pose = episode.start
    actions: list[int] = []
    locations = [start]
    for _ in range(MAX_TURNS):
        chunk = expert.plan_chunk(pose)
        if chunk is None:
            break
        poses = simulator.apply_actions(pose, chunk)
        expert.advance(poses)
        pose = poses[-1]
        actions += chunk
        locations += [
            visited[:3] for visited, action in zip(poses, chunk, strict=True) if action == Action.FORWARD
        ]
        if Action.STOP in chunk:
            (geodesic,) = simulator.compute_geodesic_distances([start], [goal])
            return SolvedEpisode(replace(episode, locations=tuple(locations)), actions, geodesic)
    return None
