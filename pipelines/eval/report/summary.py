"""Computes all the numbers of a report, as JSON values."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from navigation.metrics import average_metrics
from pipelines.config.stages.evaluation import SECTIONS
from pipelines.eval.report.comparison import TASK_CONDITIONS, compare_results, select_baseline, stack_metrics
from pipelines.eval.report.training import StageOutputs, summarise_dagger, summarise_training
from pipelines.eval.report.uncertainty import compute_intervals
from pipelines.eval.report.verdicts import add_verdicts, format_verdict
from pipelines.eval.results import EPISODE_KINDS, METRICS, EpisodeResult, EvalResult

HORIZONS = "short (under 50)", "medium (50 to 99)", "long (100 or more)"
"""Groups of episodes by the number of executed steps, as in the paper's Table IV."""
GROUPINGS: dict[str, Callable[[EpisodeResult], str | None]] = {
    "horizon": lambda episode: (
        None if episode.steps is None else HORIZONS[bisect.bisect([50, 100], episode.steps)]
    ),
    "language": lambda episode: episode.language,
    "scene": lambda episode: episode.location,
}


def summarise_results(
    results: Sequence[EvalResult], stages: StageOutputs, sections: Collection[str] = SECTIONS
) -> dict[str, Any]:
    """Return one entry per result under `results`, and the tables that `sections` names.

    Each result after the first is compared with the first earlier one that had the same task. `stages` are
    those of `find_training_stages`.
    """
    summary: dict[str, Any] = {"results": [_summarise_result(result, sections) for result in results]}
    if "comparison" in sections:
        summary["comparisons"] = _summarise_comparisons(results)
    if "lighting" in sections:
        summary["lighting"] = _summarise_lighting(results)
    if "training" in sections:
        summary["training"] = summarise_training(stages)
    if "dagger" in sections:
        summary["dagger"] = summarise_dagger(stages)
    return summary


def _summarise_comparisons(results: Sequence[EvalResult]) -> list[dict[str, Any]]:
    """Compare each later result with its baseline. Results of different tasks have no winner."""
    comparisons = [
        compare_results(result, select_baseline(result, results[:index]))
        for index, result in enumerate(results[1:], 1)
    ]
    add_verdicts(entry["differences"] for entry in comparisons if entry["comparable"] is not False)
    return [comparison | {"verdict": _format_comparison(comparison)} for comparison in comparisons]


def _format_comparison(comparison: dict[str, Any]) -> str:
    name = comparison["result"]
    baseline_name = comparison["against"]
    reasons = "; ".join(comparison["reasons"])
    if comparison["comparable"] is False:
        return f"{name} is not comparable with {baseline_name}: {reasons}."
    verdict = format_verdict(name, baseline_name, comparison["differences"])
    return f"{verdict} {name} may not be comparable with {baseline_name}: {reasons}." if reasons else verdict


def _summarise_result(result: EvalResult, sections: Collection[str]) -> dict[str, Any]:
    """Return the metrics object of `result`, extended with intervals, notes and the requested `sections`."""
    entry = {"unreachable": 0, "unknown_distance": 0} | result.compute_metrics()
    entry |= {
        "name": result.label,
        "complete": result.complete,
        "out_of_date": result.is_out_of_date,
        "missing": result.missing,
        "simulator_failures": result.failures,
        "intervals": dict(zip(METRICS, compute_intervals(stack_metrics(result.episodes)), strict=True)),
        "notes": result.notes,
        **{
            name: result.conditions.get(name) for name in ("success_distance", "max_steps", "collisions_fail")
        },
    }
    if "failures" in sections:
        counts = Counter(map(result.classify_episode, result.episodes))
        entry["kinds"] = {kind: counts[kind] for kind in EPISODE_KINDS if counts[kind]}
    entry |= {
        f"by_{name}": _summarise_groups(result, get_group_name)
        for name, get_group_name in GROUPINGS.items()
        if name in sections
    }
    if "episodes" in sections:
        entry["by_episode"] = [summarise_episode(result, episode) for episode in result.episodes]
    return entry


def summarise_episode(result: EvalResult, episode: EpisodeResult) -> dict[str, Any]:
    """Return the JSON entry of one `episode` of `result`."""
    return {
        "id": episode.id,
        "scene": episode.location,
        "language": episode.language,
        "kind": result.classify_episode(episode),
        "steps": episode.steps,
        "collisions": episode.collisions,
        **episode.metrics,
        "seen_episode": result.overlap.episodes.get(episode.id),
        "seen_scene": result.overlap.scenes.get(episode.scene or ""),
        "instruction": episode.instruction,
    }


def _summarise_groups(
    result: EvalResult, get_group_name: Callable[[EpisodeResult], str | None]
) -> dict[str, Any]:
    groups = defaultdict(list)
    for episode in result.episodes:
        name = get_group_name(episode)
        if name:
            groups[name].append(episode)
    return {
        name: {
            "episodes": len(episodes),
            **average_metrics(episode.metrics for episode in episodes),
            "training_overlap": result.count_overlap(episodes),
        }
        for name, episodes in groups.items()
    }


def _summarise_lighting(results: Sequence[EvalResult]) -> list[dict[str, Any]]:
    """Compare results that differ only in lighting with their daylight result, as in the paper's Table VI."""
    results_by_task = defaultdict(list)
    for result in results:
        if result.conditions and result.compute_metrics()["sr"] is not None:
            names = *TASK_CONDITIONS, "checkpoint", "policy", "policy_settings", "episodes", "control"
            task = [result.conditions.get(name) for name in names]
            results_by_task[repr(task)].append(result)
    rows = []
    for group in results_by_task.values():
        day_results = [result for result in group if result.conditions["lighting"] == "day"]
        dimmed_results = [result for result in group if result.conditions["lighting"] != "day"]
        if day_results and dimmed_results:
            rows.append(_build_lighting_row(day_results[0], None))
            for result in dimmed_results:
                change = compare_results(result, day_results[0])["differences"]["sr"]
                rows.append(_build_lighting_row(result, change))
    return rows


def _build_lighting_row(result: EvalResult, change: dict[str, Any] | None) -> dict[str, Any]:
    return {
        "result": result.label,
        "lighting": result.conditions["lighting"],
        "completed": sum(episode.metrics["sr"] == 1 for episode in result.episodes),
        "episodes": len(result.episodes),
        "sr": result.compute_metrics()["sr"],
        "change": change,
        "training_overlap": result.count_overlap(),
    }
