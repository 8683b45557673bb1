"""The tables of a report's `train` and `dagger` stages."""

from typing import Any

from pipelines.core.curves import VALIDATION_PREFIX
from pipelines.eval.report.cells import Cell, NumericCell, Row, Table

TRAINING_TITLE = "Training"
PREDICTOR_TITLES = {"2d": "2D", "3d": "3D"}
DAGGER_DEFINITIONS = {
    "Expert turns": "Turns at which the expert's chunk was executed, in percent.",
    "Stopped by expert": "Episodes that the expert ended. It is no success rate: the policy never ends one.",
    "Agreement": "Turns at which the policy proposed the expert's chunk, in percent. Higher is better.",
    "First action": "Turns at which it proposed the expert's first action, in percent. Higher is better.",
    "Premature STOPs": "Turns at which it would have stopped before the expert, in percent. Lower is better.",
    "Missed STOPs": "The expert's STOPs that it did not propose, in percent. Lower is better.",
}


def build_training_table(entries: list[dict[str, Any]]) -> Table:
    """Return the table of the `entries` of `summarise_training`."""
    rows = []
    statements = []
    for entry in entries:
        final_values = entry["final"]
        best = entry.get("best")
        row: Row = {
            "Stage": entry["name"],
            "Steps": NumericCell(entry["steps"]),
            "Windows": NumericCell(entry["windows"]) if "windows" in entry else None,
            "Loss": _build_loss_cell(entry["final_loss"]),
            "Validation loss": _build_loss_cell(final_values.get("validation/loss")),
        }
        for name, title in PREDICTOR_TITLES.items():
            split, error, copy_error = _get_predictor_errors(final_values, name)
            row[f"{title} error"] = _build_loss_cell(error)
            row[f"{title} copy"] = _build_loss_cell(copy_error)
            if error is not None and copy_error is not None:
                verdict = "beats" if error < copy_error else "does not beat"
                statements.append(
                    f"{entry['name']}: The {title} predictor {verdict} copying the current frame, "
                    f"with a {split} error of {error:.3g} against {copy_error:.3g}."
                )
        row["Best step"] = NumericCell(best["step"]) if best else None
        row["Chosen by"] = best["metric"] if best else None
        rows.append(row)
    notes = ["Losses and errors are the last ones logged. Lower is better."]
    if statements:
        notes.append(
            "A latent predictor's copy baseline is the error of repeating the current frame's latents."
        )
    unrecorded_names = [entry["name"] for entry in entries if not entry["final"]]
    if unrecorded_names:
        notes.append(
            f"{', '.join(unrecorded_names)}: Up to release 0.5.0, curves were stored only in MLflow."
        )
    return Table(TRAINING_TITLE, rows, notes, statements=statements)


def _get_predictor_errors(
    final_values: dict[str, float], name: str
) -> tuple[str, float | None, float | None]:
    """Return the split, the predictor's error and the copy baseline. Validation has priority."""
    prefix = VALIDATION_PREFIX if f"{VALIDATION_PREFIX}copy_error_{name}" in final_values else ""
    return (
        "validation" if prefix else "training",
        final_values.get(f"{prefix}prediction_error_{name}"),
        final_values.get(f"{prefix}copy_error_{name}"),
    )


def _build_loss_cell(value: float | None) -> Cell:
    return None if value is None else NumericCell(value, 4)


def build_dagger_table(entries: list[dict[str, Any]]) -> Table:
    """Return the table of the `entries` of `summarise_dagger`."""
    rows: list[Row] = []
    for entry in entries:
        policy = entry["policy"] or {}
        expert_stop_count = policy.get("expert_stops")
        rows.append(
            {
                "Stage": entry["name"],
                "Trajectories": NumericCell(entry["trajectories"]),
                "Turns": NumericCell(entry["turns"]),
                "Expert turns": _build_percent_cell(entry["expert_share"]),
                "Stopped by expert": NumericCell(entry["outcomes"].get("stopped_by_expert", 0)),
                "At step limit": NumericCell(entry["outcomes"].get("step_limit", 0)),
                "Agreement": _build_percent_cell(policy.get("agreement")),
                "First action": _build_percent_cell(policy.get("first_action_agreement")),
                "Premature STOPs": _build_percent_cell(policy.get("premature_stop_rate")),
                "Missed STOPs": _build_percent_cell(
                    policy["missed_stops"] / expert_stop_count if expert_stop_count else None
                ),
            }
        )
    unknown_names = ", ".join(entry["name"] for entry in entries if not entry["policy"])
    note = f"{unknown_names}: No proposals were stored, as in release 0.5.0 or with `expert_share: 1`."
    return Table("DAgger", rows, [note] if unknown_names else [], definitions=DAGGER_DEFINITIONS)


def _build_percent_cell(fraction: float | None) -> Cell:
    return "unknown" if fraction is None else NumericCell(100 * fraction, 1)
