"""Rescores a stored result at another success distance, without a simulator."""

import math
import sys
from dataclasses import replace

from navigation.metrics import compute_episode_metrics
from navigation.simulators import is_builtin
from pipelines.eval.results import EpisodeResult, EvalResult
from prospect.errors import InputError

MAX_NDTW_ERROR = 1e-9
"""The largest error that a stored nDTW which underflowed may cause in the rescored value."""


def rescore_result(result: EvalResult, success_distance: float) -> EvalResult:
    """Return a copy of `result` with the metrics that its paths score at `success_distance` metres.

    Raises `InputError` if the stored data does not determine them.
    """
    if not 0 < success_distance < math.inf:
        raise InputError(f"The success distance must be a positive number of metres, not {success_distance}.")
    if not result.conditions:
        raise InputError(
            f"{result.name} cannot be rescored: an external result records neither STOP nor the distance to "
            "the goal at each step. Leave it out, or keep the success distance."
        )
    stored_distance = result.conditions["success_distance"]
    if success_distance == stored_distance:
        return result
    return replace(
        result,
        episodes=[_rescore_episode(result, episode, success_distance) for episode in result.episodes],
        conditions=result.conditions | {"success_distance": success_distance},
        notes=[
            *result.notes,
            f"Rescored at {success_distance:g} m. It was evaluated at {stored_distance:g} m.",
        ],
    )


def _rescore_episode(result: EvalResult, episode: EpisodeResult, success_distance: float) -> EpisodeResult:
    if not len(episode.distances):  # The episode has no goal.
        return episode
    conditions = result.conditions
    has_stopped = episode.outcome == "stopped" and not (conditions["collisions_fail"] and episode.collisions)
    # The poses are stored as they were before `align_to_floor`. Scoring version 1 aligned only episodes whose
    # start height looks like that of the built-in simulator.
    is_floor_level = is_builtin(conditions["simulator"])
    may_be_aligned = conditions["scoring_version"] > 1
    start_height = float(episode.poses[0, 1])
    is_flat = is_floor_level and (may_be_aligned or start_height == round(start_height, 2))
    positions = [(x, 0.0 if is_flat else y, z) for x, y, z, _ in episode.poses.tolist()]
    metrics = compute_episode_metrics(
        positions, episode.distances.tolist(), has_stopped, (), success_distance
    )

    def build_error(cause: str) -> InputError:
        return InputError(
            f"{result.name} cannot be rescored at {success_distance:g} m: in episode {episode.id}, {cause}. "
            f"Evaluate it with success_distance={success_distance:g}."
        )

    stored_spl = episode.metrics["spl"]
    if metrics["sr"] and episode.metrics["sr"] and stored_spl is not None:
        metrics["spl"] = stored_spl
    elif metrics["sr"] and may_be_aligned and not is_floor_level:
        raise build_error("SPL needs the heights of the path on Habitat's floor, which are not stored")
    stored_ndtw = episode.metrics["ndtw"]
    if stored_ndtw is not None:
        # nDTW is exp(-DTW / (success distance x reference points)), so another distance is a power of it.
        exponent = conditions["success_distance"] / success_distance
        if stored_ndtw < sys.float_info.min and sys.float_info.min**exponent > MAX_NDTW_ERROR:
            raise build_error("the stored nDTW underflowed to 0")
        ndtw = stored_ndtw**exponent
        metrics["ndtw"] = ndtw
        metrics["sdtw"] = metrics["sr"] * ndtw
    return replace(episode, metrics=metrics)  # type: ignore[arg-type]
