"""A simulator that answers the repeated requests of a group's rollouts from a cache."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from navigation.geometry import Point, Pose
from navigation.simulators.restarting import RestartingSimulator
from prospect.actions import Action

CACHE_SIZE = 4096


class CachingSimulator(RestartingSimulator):
    """A simulator holds no episode state, so a response depends only on the scene and the request."""

    def apply_actions(self, pose: Pose, actions: Sequence[Action]) -> list[Pose]:
        return list(self._request_cached(self._scene, "apply_actions", pose, tuple(actions)))

    def project_to_floor(self, points: Sequence[Point]) -> list[Point]:
        return list(self._request_cached(self._scene, "project_to_floor", tuple(points)))

    def compute_geodesic_distances(self, positions: Sequence[Point], goals: Sequence[Point]) -> list[float]:
        request = functools.partial(self._request_cached, self._scene, "compute_geodesic_distances")
        return [request((position,), tuple(goals))[0] for position in positions]

    @functools.cached_property
    def _request_cached(self) -> Callable[..., Any]:
        return functools.lru_cache(CACHE_SIZE)(self._request_uncached)

    def _request_uncached(self, _scene: Path | None, method: str, *arguments: Any) -> Any:
        """`_scene` is only part of the cache key."""
        return getattr(super(), method)(*arguments)
