"""A sweep's table: each variant's means over its seeds, and its differences from the first variant."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipelines.config.recipe import Recipe
from pipelines.config.stages.train import strip_best_suffix
from pipelines.core.context import RunContext
from pipelines.eval.names import make_unique_name, shorten_paths
from pipelines.eval.overlap import merge_overlaps
from pipelines.eval.report.cells import NumericCell, Row, Table
from pipelines.eval.report.comparison import compare_results, stack_metrics
from pipelines.eval.report.tables import (
    build_difference_cell,
    build_metric_cells,
    build_overlap_cells,
    build_overlap_notes,
)
from pipelines.eval.report.uncertainty import compute_intervals, compute_p_values
from pipelines.eval.report.verdicts import Differences, add_verdicts, format_method, format_verdict
from pipelines.eval.results import METRICS, EvalResult
from pipelines.eval.storage import read_stored_result


def select_evaluations(recipe: Recipe) -> dict[str, str]:
    """Map a title for each episode set to the `eval` stage of the last checkpoint, excluding controls."""
    last_training = [name for name, stage in recipe.stages.items() if stage.kind in ("train", "rl")][-1:]
    stages_by_title: dict[str, str] = {}
    for name, stage in recipe.stages.items():
        if stage.kind != "eval" or stage.control:
            continue
        if last_training in ([], [strip_best_suffix(stage.checkpoint or "")]):
            title = shorten_paths([stage.episodes])[0]
            if stage.lighting != "day":
                title += f" at {stage.lighting}"
            stages_by_title[make_unique_name(title, stages_by_title)] = name
    return stages_by_title


def compare_variants(contexts: Mapping[str, Sequence[RunContext]]) -> list[dict[str, Any]]:
    """Return a row for each episode set and variant. `contexts` has each label's finished run per seed."""
    results: dict[str, dict[str, list[EvalResult]]] = {}
    for label, seed_contexts in contexts.items():
        for context in seed_contexts:
            for title, stage in select_evaluations(context.recipe).items():
                result = read_stored_result(context.outputs[stage].directory)
                results.setdefault(title, {}).setdefault(label, []).append(result)
    rows = []
    for title, variants in results.items():
        baseline_label, baseline = next(iter(variants.items()))
        for label, seed_results in variants.items():
            comparison = compare_results(seed_results[0], baseline[0])
            values = _stack_seed_metrics(seed_results)
            differences = None
            tests = None
            if label != baseline_label and comparison["comparable"]:
                episode_differences = values - _stack_seed_metrics(baseline)
                differences = _compute_means(episode_differences)
                tests = _test_differences(episode_differences, differences)
            rows.append(
                {
                    "variant": label,
                    "episodes": title,
                    "seeds": len(seed_results),
                    **_compute_means(values),
                    "sr_by_seed": [result.compute_metrics()["sr"] for result in seed_results],
                    "training_overlap": merge_overlaps([result.count_overlap() for result in seed_results]),
                    "against": baseline_label,
                    "differences": differences,
                    "tests": tests,
                    "reasons": comparison["reasons"],
                }
            )
    add_verdicts(row["tests"] for row in rows if row["tests"])
    return rows


def build_sweep_table(rows: Sequence[dict[str, Any]]) -> Table:
    """Format the `rows` of `compare_variants` as a report table."""
    cells: list[Row] = [
        {
            "Variant": row["variant"],
            "Episodes": row["episodes"],
            "Seeds": NumericCell(row["seeds"]),
            **build_metric_cells(row),
            "SR against the first": build_difference_cell("sr", (row["tests"] or {}).get("sr")),
            "SPL against the first": build_difference_cell("spl", (row["tests"] or {}).get("spl")),
            **build_overlap_cells(row["training_overlap"]),
        }
        for row in rows
    ]
    units = "episodes and seeds" if rows[0]["seeds"] > 1 else "episodes, which leave out how seeds differ"
    notes = [f"NE is in metres, and the rest in percent. In brackets, 95% bootstrap intervals over {units}."]
    notes += [
        f"{row['variant']} is not comparable with {row['against']}: {'; '.join(row['reasons'])}."
        for row in rows
        if row["reasons"]
    ]
    notes += format_method(row["tests"] for row in rows)
    notes += build_overlap_notes(
        (f"{row['variant']} on {row['episodes']}", row["training_overlap"]) for row in rows
    )
    statements = [
        f"On {row['episodes']}, {format_verdict(row['variant'], row['against'], row['tests'])}"
        for row in rows
        if row["tests"]
    ]
    return Table("Sweep", cells, notes, statements=statements)


def _test_differences(episode_differences: np.ndarray, means: dict[str, Any]) -> Differences:
    """Test each episode's mean difference over the seeds. The intervals in `means` also resample seeds."""
    p_values = compute_p_values(np.nan_to_num(episode_differences).mean(axis=0))
    return {
        name: None
        if means[name] is None
        else {"mean": means[name], "interval": means["intervals"][name], "p": p_value}
        for name, p_value in zip(METRICS, p_values, strict=True)
    }


def _stack_seed_metrics(seeds: Sequence[EvalResult]) -> np.ndarray:
    """Return the metrics as an array [seeds, episodes, metrics], with episodes sorted by ID."""
    return np.stack(
        [stack_metrics(sorted(result.episodes, key=lambda episode: episode.id)) for result in seeds]
    )


def _compute_means(values: np.ndarray) -> dict[str, Any]:
    bounds = dict(zip(METRICS, compute_intervals(values), strict=True))
    means = {
        name: float(np.nanmean(values[..., index])) if bounds[name] else None
        for index, name in enumerate(METRICS)
    }
    return means | {"intervals": bounds}
