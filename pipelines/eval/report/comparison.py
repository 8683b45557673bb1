"""Compares two results episode by episode: whether they are comparable, and how their metrics differ."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pipelines.eval.report.uncertainty import compute_intervals, compute_p_values
from pipelines.eval.results import METRICS, EpisodeResult, EvalResult
from prospect.settings import flatten_mapping

TASK_CONDITIONS = (
    "simulator",
    "scoring_version",
    "embodiment",
    "success_distance",
    "max_steps",
    "collisions_fail",
)
"""Results that differ in any of these were evaluated on different tasks."""
IDENTITY_FIELDS = {
    "location": "scenes",
    "start": "starting poses",
    "goals": "goals",
    "instruction": "instructions",
}
"""The attributes that identify an episode, since ids repeat across files, and their labels in messages."""


def stack_metrics(episodes: Iterable[EpisodeResult]) -> np.ndarray:
    """Return the metrics of `episodes` as [episodes, len(METRICS)], with NaN for unknown values."""
    rows = [[episode.metrics[name] for name in METRICS] for episode in episodes]
    return np.array(rows, float).reshape(-1, len(METRICS))


def select_baseline(result: EvalResult, candidates: Sequence[EvalResult]) -> EvalResult:
    """Return the first of `candidates` whose episodes, conditions and lighting best match `result`."""

    def rank_mismatches(baseline: EvalResult) -> tuple[bool, ...]:
        return (
            bool(_list_episode_mismatches(result, baseline)),
            bool(_list_condition_mismatches(result, baseline)),
            result.conditions.get("lighting") != baseline.conditions.get("lighting"),
        )

    same_dataset_candidates = [baseline for baseline in candidates if _has_same_dataset(result, baseline)]
    return min(same_dataset_candidates or candidates, key=rank_mismatches)


def compare_results(result: EvalResult, baseline: EvalResult) -> dict[str, Any]:
    """Return the paired comparison of `result` with `baseline`, as JSON values.

    `comparable` is None if no mismatch is found but an external result lacks the data to rule one out.
    Differences are computed over the shared episodes, and are None if the episode sets do not match.
    """
    episode_mismatches = _list_episode_mismatches(result, baseline)
    reasons = episode_mismatches + _list_condition_mismatches(result, baseline)
    pairs = [] if episode_mismatches else _pair_episodes(result, baseline)
    caveats = []
    if not (result.conditions and baseline.conditions):
        caveats.append("an external result records neither its simulator nor its camera")
    if any(first.start is None or second.start is None for first, second in pairs):
        caveats.append("episodes are matched without their starting poses, in which releases of R2R differ")
    is_comparable = None if caveats else True
    differences = stack_metrics(first for first, _ in pairs) - stack_metrics(second for _, second in pairs)
    successes = differences[:, METRICS.index("sr")]
    columns = zip(
        METRICS, differences.T, compute_intervals(differences), compute_p_values(differences), strict=True
    )
    return {
        "result": result.label,
        "against": baseline.label,
        "comparable": False if reasons else is_comparable,
        "reasons": reasons or caveats,
        "episodes": len(pairs),
        "training_overlap": result.count_overlap(),
        "against_training_overlap": baseline.count_overlap(),
        "won": int((successes > 0).sum()),
        "lost": int((successes < 0).sum()),
        "differences": {
            name: {"mean": float(np.nanmean(column)), "interval": interval, "p": p_value}
            if interval
            else None
            for name, column, interval, p_value in columns
        },
    }


def _pair_episodes(result: EvalResult, baseline: EvalResult) -> list[tuple[EpisodeResult, EpisodeResult]]:
    baseline_by_id = {episode.id: episode for episode in baseline.episodes}
    # Sort by id, so that sums round identically for any row order.
    episodes = sorted(result.episodes, key=lambda episode: episode.id)
    return [(episode, baseline_by_id[episode.id]) for episode in episodes if episode.id in baseline_by_id]


def _has_same_dataset(result: EvalResult, baseline: EvalResult) -> bool:
    """Return whether the checksums of their episodes and scenes are known, and equal."""
    return result.conditions.get("episodes", "unknown") == baseline.conditions.get("episodes")


def _list_episode_mismatches(result: EvalResult, baseline: EvalResult) -> list[str]:
    if _has_same_dataset(result, baseline):
        return []
    pairs = _pair_episodes(result, baseline)
    reasons = []
    # Only an incomplete result may lack episodes that the other one has.
    result_lacks_episodes = result.complete is not False and len(baseline.episodes) > len(pairs)
    baseline_lacks_episodes = baseline.complete is not False and len(result.episodes) > len(pairs)
    if not pairs or result_lacks_episodes or baseline_lacks_episodes:
        sizes = f"{len(result.episodes):,} and {len(baseline.episodes):,}"
        reasons.append(f"they have {sizes} episodes, with {len(pairs):,} ids in common")
    is_shuffled = result.is_shuffled or baseline.is_shuffled
    for name, label in IDENTITY_FIELDS.items():
        contents = ((getattr(first, name), getattr(second, name)) for first, second in pairs)
        count = sum(have_different_values(first, second) for first, second in contents)
        if count and not (is_shuffled and name == "instruction"):
            reasons.append(f"{count:,} episodes share an id but have other {label}")
    return reasons


def have_different_values(first: Any, second: Any) -> bool:
    """Return whether two values of an identity field (text or coordinates) are both known and differ."""
    if first is None or second is None or first == second:
        return False
    if isinstance(first, str):
        return bool(first.strip() != second.strip())  # See `strip_instructions`.
    if len(first) != len(second):
        return True
    return bool(np.abs(np.subtract(first, second)).max() > 1e-4)  # Copies of a file round differently.


def _list_condition_mismatches(result: EvalResult, baseline: EvalResult) -> list[str]:
    baseline_values = _flatten_task_conditions(baseline)
    return [
        f"{key.removeprefix('embodiment.')} is {value}, not {baseline_values[key]}"
        for key, value in _flatten_task_conditions(result).items()
        if baseline_values.get(key, value) != value
    ]


def _flatten_task_conditions(result: EvalResult) -> dict[str, Any]:
    conditions = {key: value for key, value in result.conditions.items() if key in TASK_CONDITIONS}
    return dict(flatten_mapping(conditions))
