"""The expert policy, which follows an episode's reference path from the agent's current pose."""

import functools
import math
from collections.abc import Iterable
from typing import Annotated, NamedTuple, Self

from pydantic import PositiveFloat, model_validator

from navigation.episodes import Episode
from navigation.geometry import Point, Pose, wrap_angle
from navigation.simulators import Simulator
from prospect.actions import CHUNK_LENGTH, Action, Chunk
from prospect.settings import FINGERPRINT_IF_NON_DEFAULT, Settings

MAX_DEMONSTRATION_TURNS = 250
"""Bounds `Expert.get_demonstration` if the planner cycles."""


class ExpertSettings(Settings):
    """When the expert considers a waypoint or the goal reached."""

    waypoint_radius: PositiveFloat = 0.5
    """Distance in metres within which the expert treats a waypoint of the reference path as passed."""
    goal_radius: PositiveFloat = 0.25
    """Distance in metres from the goal within which the expert chooses STOP."""
    recovery_radius: Annotated[PositiveFloat | None, FINGERPRINT_IF_NON_DEFAULT] = None
    """In DAgger, distance in metres within which a waypoint that the policy missed counts as passed, if the
    nearest demonstrated position comes after that waypoint. Labels on the demonstrated path do not change."""

    @model_validator(mode="after")
    def _check_recovery_radius(self) -> Self:
        if self.recovery_radius and self.recovery_radius <= self.waypoint_radius:
            raise ValueError(f"recovery_radius must be greater than waypoint_radius ({self.waypoint_radius})")
        return self


class Demonstration(NamedTuple):
    """A summary of the expert's rollout of an episode."""

    turn_count: int
    remaining_counts: dict[Point, int]
    """For each position, the number of waypoints that remained when the expert first reached it."""


class Expert:
    """Plans actions for one episode, and tracks the waypoints that remain. Build it with `start`."""

    def __init__(self, simulator: Simulator, episode: Episode, settings: ExpertSettings) -> None:
        self.simulator = simulator
        self._episode = episode
        self._settings = settings
        goal = episode.goals[0]
        path = episode.reference_path
        if path and math.dist(path[-1], goal) < settings.goal_radius:  # R2R v1 paths omit the goal.
            path = path[:-1]
        self._waypoints = [(waypoint, settings.waypoint_radius) for waypoint in path]
        self._waypoints.append((goal, settings.goal_radius))
        self._demonstration: Demonstration | None = None

    @classmethod
    def start(cls, simulator: Simulator, episode: Episode, settings: ExpertSettings) -> Self:
        """Return an expert at the start of `episode`. `simulator` must have loaded the episode's scene."""
        expert = cls(simulator, episode, settings)
        expert.advance([episode.start])
        return expert

    def get_demonstration(self) -> Demonstration:
        """Return the expert's rollout of the episode, up to STOP or a planner failure. It is cached."""
        if self._demonstration:
            return self._demonstration
        settings = self._settings.model_copy(update={"recovery_radius": None})
        expert = Expert.start(self.simulator, self._episode, settings)
        pose = self._episode.start
        turn_count = 0
        remaining_counts = {pose[:3]: len(expert._waypoints)}
        while turn_count < MAX_DEMONSTRATION_TURNS:
            chunk = expert.plan_chunk(pose)
            if chunk is None:
                break
            turn_count += 1
            poses = self.simulator.apply_actions(pose, chunk)
            for pose in poses:
                expert.advance([pose])
                remaining_counts.setdefault(pose[:3], len(expert._waypoints))
            if Action.STOP in chunk:
                break
        self._demonstration = Demonstration(turn_count, remaining_counts)
        return self._demonstration

    def plan_chunk(self, pose: Pose) -> Chunk | None:
        """Return the next chunk from `pose`, or None if planning fails. This consumes no waypoint."""
        actions: list[Action] = []
        end_pose = pose
        for waypoint, radius in self._waypoints:
            plan = self.simulator.plan_actions(end_pose, waypoint, radius, CHUNK_LENGTH - len(actions))
            if plan is None:
                return None
            planned_actions, end_pose = plan
            actions += planned_actions
            if len(actions) == CHUNK_LENGTH:
                # A chunk that does not change the pose would be planned again indefinitely.
                is_stuck = math.dist(pose[:3], end_pose[:3]) + abs(wrap_angle(end_pose[3] - pose[3])) < 1e-4
                return None if is_stuck else tuple(actions)
        return (*actions, Action.STOP)

    def advance(self, poses: Iterable[Pose]) -> None:
        """Remove the waypoints that the agent passed at `poses`, the poses it actually visited."""
        for pose in poses:
            while len(self._waypoints) > 1 and self._has_passed_waypoint(pose[:3]):
                del self._waypoints[0]

    def _has_passed_waypoint(self, position: Point) -> bool:
        waypoint, radius = self._waypoints[0]
        recovery_radius = self._settings.recovery_radius
        if self._is_within_radius(position, waypoint, radius):
            return True
        if not recovery_radius or not self._is_within_radius(position, waypoint, recovery_radius):
            return False
        remaining_counts = self.get_demonstration().remaining_counts
        nearest = min(remaining_counts, key=functools.partial(math.dist, position))
        return remaining_counts[nearest] < len(self._waypoints)

    def _is_within_radius(self, position: Point, waypoint: Point, radius: float) -> bool:
        # The horizontal distance is a lower bound on the geodesic distance, and needs no request.
        is_near = math.dist(position[::2], waypoint[::2]) < radius
        return is_near and self.simulator.compute_geodesic_distances([position], [waypoint])[0] < radius
