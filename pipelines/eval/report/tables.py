"""Arranges a summary's numbers into the tables that every output format shows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pipelines.eval.overlap import OverlapCounts, format_overlap, format_overlap_count
from pipelines.eval.report.cells import NumericCell, Row, Table
from pipelines.eval.report.definitions import METRIC_DEFINITIONS
from pipelines.eval.report.summary import GROUPINGS, HORIZONS
from pipelines.eval.report.training_tables import build_dagger_table, build_training_table
from pipelines.eval.report.verdicts import format_method
from pipelines.eval.results import EPISODE_KINDS

METRIC_TITLES = {name: metric.title for name, metric in METRIC_DEFINITIONS.items()}
COMPARABLE_LABELS = {True: "yes", False: "NO", None: "unverified"}
SEEN_LABELS = {True: "yes", False: "no", None: "unknown"}
OVERLAP_TITLES = {"episodes": "Seen episodes", "scenes": "Seen scenes"}

Summary = dict[str, Any]


def build_tables(summary: Summary) -> list[Table]:
    """Return the non-empty tables of a `summarise_results` summary, starting with the results table."""
    entries = summary["results"]
    tables = [
        _build_results_table(entries),
        _build_comparison_table(summary.get("comparisons", [])),
        _build_lighting_table(summary.get("lighting", [])),
        build_training_table(summary.get("training", [])),
        build_dagger_table(summary.get("dagger", [])),
        _build_endings_table([entry for entry in entries if entry.get("kinds")]),
        *(_build_group_table(entries, name) for name in GROUPINGS),
        _build_episode_table(entries),
    ]
    return [table for table in tables if table.rows]


def _build_results_table(entries: list[Summary]) -> Table:
    rows: list[Row] = [
        {
            "Result": entry["name"],
            "Simulator": entry["simulator"],
            "Episodes": NumericCell(entry["episodes"]),
            "Unreachable": NumericCell(entry["unreachable"]) if entry["unreachable"] else None,
            "Unknown distance": NumericCell(entry["unknown_distance"]) if entry["unknown_distance"] else None,
            **build_metric_cells(entry),
            **build_overlap_cells(entry["training_overlap"]),
        }
        for entry in entries
    ]
    method = "NE is in metres, and the rest in percent. In brackets, 95% bootstrap intervals over episodes."
    notes = [
        method,
        *_merge_notes((entry["name"], note) for entry in entries for note in _iterate_notes(entry)),
    ]
    notes += build_overlap_notes((entry["name"], entry["training_overlap"]) for entry in entries)
    definitions = {metric.title: metric.format_definition() for metric in METRIC_DEFINITIONS.values()}
    statements = _list_protocols(entries)
    return Table("Results", rows, notes, is_headline=True, statements=statements, definitions=definitions)


def _list_protocols(entries: list[Summary]) -> list[str]:
    """Return a sentence for each distinct success distance and step limit, with its results if several."""
    protocols = {}
    for entry in entries:
        protocol = "An external result records neither its success distance nor its step limit."
        if entry["success_distance"] is not None:
            protocol = (
                f"The success distance is {entry['success_distance']:g} m, "
                f"and the step limit is {entry['max_steps']:,} actions."
            )
        if entry["collisions_fail"]:
            protocol += " Any collision is a failure."
        protocols[entry["name"]] = protocol
    distinct_protocols = set(protocols.values())
    return list(distinct_protocols) if len(distinct_protocols) == 1 else _merge_notes(protocols.items())


def _merge_notes(named_notes: Iterable[tuple[str, str]]) -> list[str]:
    """Return each distinct note of the (name, note) pairs once, after the names that it applies to."""
    names_by_note: dict[str, dict[str, None]] = {}
    for name, note in named_notes:
        names_by_note.setdefault(note, {})[name] = None
    return [f"{', '.join(names)}: {note}" for note, names in names_by_note.items()]


def _iterate_notes(entry: Summary) -> Iterator[str]:
    if entry["complete"] is None:
        yield "The file does not say whether it is complete. --episodes checks that."
    failed_ids = [failure["episode_id"] for failure in entry["simulator_failures"]]
    if failed_ids:
        yield f"The simulator kept failing on these episodes. Run again to retry: {', '.join(failed_ids)}."
    count = entry["unreachable"]
    if count:
        yield f"Episodes with no route to the goal: {count:,}. They are failures, and are left out of NE."
    count = entry["unknown_distance"]
    if count:
        yield f"Episodes whose final distance is unknown: {count:,}. They count in every metric but NE."
    if entry["out_of_date"]:
        yield "Its settings or its inputs have changed since it was made. Run its stage again."
    if entry.get("selection_overlap"):
        yield format_selection_warning(entry["selection_overlap"])
    yield from entry["notes"]


def format_selection_warning(episode_count: int) -> str:
    """Return the warning for a result that has `episode_count` of its checkpoint's validation episodes."""
    return f"Its checkpoint was CHOSEN ON {episode_count:,} OF THESE EPISODES, so its scores are optimistic."


def _build_comparison_table(comparisons: list[Summary]) -> Table:
    rows: list[Row] = [
        {
            "Result": comparison["result"],
            "Against": comparison["against"],
            "Comparable": COMPARABLE_LABELS[comparison["comparable"]],
            "Pairs": NumericCell(comparison["episodes"]),
            "Won": NumericCell(comparison["won"]) if comparison["episodes"] else None,
            "Lost": NumericCell(comparison["lost"]) if comparison["episodes"] else None,
            **{
                title: build_difference_cell(name, comparison["differences"][name])
                for name, title in METRIC_TITLES.items()
            },
            **build_overlap_cells(comparison["training_overlap"]),
        }
        for comparison in comparisons
    ]
    notes = [
        "Result minus Against, episode by episode, with 95% intervals and a paired sign-flip test. "
        "Won and Lost count the episodes in which only one of them succeeded.",
        *format_method(comparison["differences"] for comparison in comparisons),
    ]
    baseline_overlaps = {entry["against"]: entry["against_training_overlap"] for entry in comparisons}
    for name, overlap in baseline_overlaps.items():
        notes.append(f"Baseline {name}, {format_overlap(overlap)}.")
    statements = [comparison["verdict"] for comparison in comparisons]
    return Table("Comparison", rows, notes, is_headline=True, statements=statements)


def _build_lighting_table(series: list[Summary]) -> Table:
    rows: list[Row] = [
        {
            "Result": entry["result"],
            "Lighting": entry["lighting"],
            "Completed": NumericCell(entry["completed"]),
            "Total": NumericCell(entry["episodes"]),
            "SR": _build_metric_cell("sr", entry["sr"]),
            "Change from day": build_difference_cell("sr", entry["change"]),
            **build_overlap_cells(entry["training_overlap"]),
        }
        for entry in series
    ]
    notes = ["Dusk and night are simulated on the frames. A negative change in SR is worse than by day."]
    return Table("Lighting", rows, notes, is_headline=True)


def _build_endings_table(entries: list[Summary]) -> Table:
    kinds = [kind for kind in EPISODE_KINDS if any(kind in entry["kinds"] for entry in entries)]
    rows: list[Row] = [
        {
            "Result": entry["name"],
            **{kind.capitalize(): NumericCell(entry["kinds"].get(kind, 0)) for kind in kinds},
            **build_overlap_cells(entry["training_overlap"]),
        }
        for entry in entries
    ]
    return Table("Endings", rows)


def _build_group_table(entries: list[Summary], grouping: str) -> Table:
    groups = [
        (name, entry["name"], group)
        for entry in entries
        for name, group in entry.get(f"by_{grouping}", {}).items()
    ]
    groups.sort(key=lambda item: HORIZONS.index(item[0]) if grouping == "horizon" else item[0])
    rows: list[Row] = [
        {
            grouping.capitalize(): name,
            "Result": result,
            "Episodes": NumericCell(group["episodes"]),
            **build_metric_cells(group),
            **build_overlap_cells(group["training_overlap"]),
        }
        for name, result, group in groups
    ]
    if grouping == "language" and len({row["Language"] for row in rows}) == 1:
        rows = []
    notes = ["By the steps that each result executed, so its episodes differ from the others'."]
    return Table(f"By {grouping}", rows, notes if grouping == "horizon" and len(entries) > 1 else [])


def _build_episode_table(entries: list[Summary]) -> Table:
    rows: list[Row] = [
        {
            "Result": entry["name"],
            "Episode": episode["id"],
            "Scene": episode["scene"],
            "Language": episode["language"],
            "Ending": episode["kind"],
            "Steps": None if episode["steps"] is None else NumericCell(episode["steps"]),
            "Collisions": None if episode["collisions"] is None else NumericCell(episode["collisions"]),
            **build_metric_cells(episode),
            "Seen episode": SEEN_LABELS[episode["seen_episode"]],
            "Seen scene": SEEN_LABELS[episode["seen_scene"]],
            "Instruction": episode["instruction"],
        }
        for entry in entries
        for episode in entry.get("by_episode", [])
    ]
    return Table("Episodes", rows)


def build_overlap_cells(overlap: OverlapCounts) -> Row:
    """Return the cells that count a row's episodes and scenes that were in the training data."""
    return {
        title: format_overlap_count(overlap, unit) if overlap[unit] is None else NumericCell(overlap[unit])
        for unit, title in OVERLAP_TITLES.items()
    }


def build_overlap_notes(overlaps: Iterable[tuple[str, OverlapCounts]]) -> list[str]:
    """Return the notes that explain those cells, given each row's name and counts."""
    named_notes = []
    for name, overlap in overlaps:
        notes = [f"The training overlap is unknown, because {gap}." for gap in overlap["gaps"]]
        if overlap["episodes_found"]:
            notes.append("EVALUATED ON TRAINING EPISODES, so the scores do not measure generalisation.")
        named_notes += [(name, note) for note in notes]
    legend = "Seen episodes and scenes are those that the checkpoint or its ancestors were trained on."
    return [legend, *_merge_notes(named_notes)]


def build_metric_cells(means: Summary) -> Row:
    """Return a cell for each of `METRIC_TITLES`, from a metrics object that may have `intervals`."""
    intervals = means.get("intervals", {})
    return {
        title: _build_metric_cell(name, means[name], intervals.get(name))
        for name, title in METRIC_TITLES.items()
    }


def build_difference_cell(name: str, difference: Summary | None) -> NumericCell | None:
    """Return the cell for a `difference` in the metric `name`, as `compare_results` gives it."""
    if not difference:
        return None
    cell = _build_metric_cell(name, difference["mean"], difference["interval"])
    verdict = difference["direction"] + "*" * difference["significant"] if "direction" in difference else None
    return cell and replace(
        cell,
        p_value=difference.get("p"),
        is_difference=True,
        adjusted_p_value=difference.get("adjusted_p"),
        verdict=verdict,
    )


def _build_metric_cell(
    name: str, value: float | None, interval: Sequence[float] | None = None
) -> NumericCell | None:
    if value is None:
        return None
    scale, decimals = (1, 3) if METRIC_DEFINITIONS[name].is_distance else (100, 2)
    return NumericCell(scale * value, decimals, interval and [scale * bound for bound in interval])
