"""Decides which of two results is better in each metric and whether that is significant, and says so."""

from collections.abc import Iterable, Sequence
from typing import Any

from pipelines.eval.report.definitions import METRIC_DEFINITIONS

SIGNIFICANCE_LEVEL = 0.05
TIE_TOLERANCE = 1e-9
"""Mean differences below this are rounding errors."""
METRIC_PRIORITY = "sr", "spl", "ne", "osr", "ndtw"
"""The order of metrics in a sentence. The first that differs selects the sentence's subject."""

Differences = dict[str, dict[str, Any] | None]
"""For each metric, a result's `mean` difference from its baseline, with its `interval` and `p`."""


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted by Holm's method, which bounds the probability of any false positive."""
    adjusted_values = [0.0] * len(p_values)
    running_maximum = 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_maximum = max(running_maximum, (len(p_values) - rank) * p_values[index])
        adjusted_values[index] = min(running_maximum, 1.0)
    return adjusted_values


def add_verdicts(comparisons: Iterable[Differences]) -> None:
    """Add `adjusted_p`, `significant` and `direction` to each difference that a report shows.

    All of `comparisons` are one family of tests. `direction` is `better`, `worse` or `equal`.
    """
    tests = [
        (name, difference)
        for differences in comparisons
        for name in METRIC_DEFINITIONS
        if (difference := differences[name])
    ]
    adjusted_values = adjust_p_values([difference["p"] for _, difference in tests])
    for (name, difference), adjusted_p in zip(tests, adjusted_values, strict=True):
        low, high = difference["interval"]
        difference["adjusted_p"] = adjusted_p
        difference["significant"] = adjusted_p < SIGNIFICANCE_LEVEL and not low <= 0 <= high
        difference["direction"] = _get_direction(name, difference["mean"])


def _get_direction(name: str, mean_difference: float) -> str:
    if abs(mean_difference) < TIE_TOLERANCE:
        return "equal"
    return "better" if (mean_difference < 0) == METRIC_DEFINITIONS[name].is_distance else "worse"


def format_verdict(result_name: str, baseline_name: str, differences: Differences) -> str:
    """Return one sentence on `differences`, which `add_verdicts` has annotated. It starts with the winner."""
    known = {name: difference for name in METRIC_PRIORITY if (difference := differences[name])}
    if not known:
        return f"{result_name} and {baseline_name} have no scored episode in common."
    unequal = [difference for difference in known.values() if difference["direction"] != "equal"]
    if not unequal:
        return (
            f"{result_name} and {baseline_name} are equal in every metric, so no difference is significant."
        )
    winning_direction = max(unequal, key=lambda difference: difference["significant"])["direction"]
    winner, loser = (
        (result_name, baseline_name) if winning_direction == "better" else (baseline_name, result_name)
    )
    groups: dict[tuple[bool, bool], list[str]] = {}
    for name, difference in known.items():
        if difference["direction"] != "equal":
            key = difference["significant"], difference["direction"] == winning_direction
            groups.setdefault(key, []).append(_format_margin(name, difference))
    clauses: list[str] = []
    for (is_significant, is_better), margins in sorted(groups.items(), reverse=True):
        claim = "better" if is_better else "worse"
        if not clauses:
            claim += f" than {loser}"
        claim = f"significantly {claim}" if is_significant else f"{claim}, but not significantly,"
        clauses.append(f"{claim} in {_join_words(margins)}")
    equal_titles = [METRIC_DEFINITIONS[name].title for name in known if known[name]["direction"] == "equal"]
    if equal_titles:
        clauses.append(f"equal in {_join_words(equal_titles)}")
    return f"{winner} is {'; '.join(clauses)}."


def _format_margin(name: str, difference: dict[str, Any]) -> str:
    metric = METRIC_DEFINITIONS[name]
    margin, unit = abs(difference["mean"]), "m"
    if not metric.is_distance:
        margin, unit = 100 * margin, "points"
    amount = f"{margin:.2f}" if margin >= 0.005 else "under 0.01"
    return f"{metric.title} (by {amount} {unit})"


def _join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def format_method(comparisons: Iterable[Differences | None]) -> list[str]:
    """Return the note that defines significance for `comparisons`, or no note if none has a verdict."""
    test_count = sum(
        "adjusted_p" in (difference or {})
        for differences in comparisons
        for difference in (differences or {}).values()
    )
    note = (
        f"A difference is significant (*) if its interval excludes 0 and p < {SIGNIFICANCE_LEVEL} after "
        f"Holm's correction for all {test_count:,} tests. One that is not significant may still be real."
    )
    return [note] if test_count else []
