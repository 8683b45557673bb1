"""Runs several recipes under one root, each in a thread. A shared output is computed once."""

import logging
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from infra.cancellation import POLL_INTERVAL_SECONDS, cancel_on
from infra.storage.files import write_bytes
from pipelines.config.recipe import Recipe
from pipelines.config.rounds import expand_rounds
from pipelines.core.context import ReusePolicy, RunContext
from pipelines.eval.report.formats import FORMATS
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.run_summary import update_summary
from pipelines.orchestration.runner import PipelineRunner
from pipelines.sweep.table import build_sweep_table, compare_variants, select_evaluations
from prospect.errors import InputError, ProspectError, format_bullets

logger = logging.getLogger(__name__)


def run_sweep(recipes: Mapping[str, Sequence[Recipe]], root: Path, policy: ReusePolicy) -> dict[str, Any]:
    """Run `recipes`, which has one recipe per seed for each label, under `root`, and return the summary.

    A failed run does not stop the others, and the table covers the variants that finished.
    """
    policy.check_stage_names({name for seeds in recipes.values() for name in expand_rounds(seeds[0]).stages})
    simulators: dict[str, str] = {}
    runners: dict[str, list[PipelineRunner]] = {label: [] for label in recipes}
    for label, seeds in recipes.items():
        for seed, recipe in enumerate(seeds):
            context = RunContext(recipe, root, reuse_policy=policy, simulators=simulators)
            run_label = f"{label} seed {seed}" if len(seeds) > 1 else label
            runners[label].append(_create_runner(context, run_label))
    all_runners = [runner for seeds in runners.values() for runner in seeds]
    with RunEnvironment(root) as environment:
        stages = [key for runner in all_runners for key in runner.list_stage_keys()]
        environment.status.add_stages(stages)
        summaries, failures = _run_concurrently(all_runners, environment)
        finished_variants = {
            label: [runner.context for runner in seeds]
            for label, seeds in runners.items()
            if all(runner.label in summaries for runner in seeds)
        }
        table = compare_variants(finished_variants)
        summary = update_summary(
            root, {"checkpoint": None, **_merge_summaries(summaries), "table": table}, stages
        )
        if finished_variants:
            for suffix, format_tables in FORMATS.items():
                write_bytes(root / f"sweep{suffix}", format_tables([build_sweep_table(table)]).encode())
    if failures:
        table_note = f" The table of the others is {root / 'sweep.md'}." if finished_variants else ""
        raise ProspectError(
            f"These runs failed, and the same command resumes them.{table_note}{format_bullets(failures)}"
        )
    return summary


def _create_runner(context: RunContext, label: str) -> PipelineRunner:
    try:
        if not select_evaluations(context.recipe):
            raise InputError("Nothing would be compared. Add an `eval` stage of the last checkpoint.")
        return PipelineRunner.from_context(context, label)
    except InputError as error:
        raise InputError(f"in {label}: {error}") from None


def _run_concurrently(
    runners: Sequence[PipelineRunner], environment: RunEnvironment
) -> tuple[dict[str, Any], list[str]]:
    """Return the summary of each finished run by label, and an error message for each failed run."""
    for runner in runners:
        try:
            runner.build_pools(environment)
        except ProspectError as error:
            error.variant = runner.label
            raise
    _ = environment.tracker  # Only the main thread may open it.
    futures = {runner.label: _start_run(runner, environment) for runner in runners}
    try:
        while wait(futures.values(), POLL_INTERVAL_SECONDS).not_done:
            pass  # An untimed wait would miss the interrupt by which a lost lease stops the main thread.
    except KeyboardInterrupt:
        environment.stop_event.set()
        wait(futures.values())  # Training stages save their snapshots.
        raise
    summaries, failures = {}, []
    for label, future in futures.items():
        try:
            summaries[label] = future.result()
        except ProspectError as error:
            error.variant = label
            failures.append(error.format_with_location().replace("\n", "\n    "))
        except Exception as error:  # A defect in one variant's plugin must not lose the others' table.
            failures.append(f"{label}: " + "    ".join(traceback.format_exception(error)).rstrip())
    return summaries, failures


def _start_run(runner: PipelineRunner, environment: RunEnvironment) -> Future[dict[str, Any]]:
    """Start the run in a daemon thread, so that a second interrupt does not wait for it."""
    future: Future[dict[str, Any]] = Future()

    def run_variant() -> None:
        try:
            with (
                cancel_on(environment.stop_event),
                environment.tracker.track_stage(runner.label, "variant", {}, {}) as stage_log,
            ):
                summary = runner.run_stages(environment)
                scores = {
                    name: summary["evals"][stage]
                    for name, stage in select_evaluations(runner.context.recipe).items()
                }
                if any("missing" in metrics for metrics in scores.values()):
                    raise ProspectError("\n".join(runner.list_announcements()))
                stage_log.log_metrics(scores, 0)
            future.set_result(summary)
        except BaseException as error:
            if isinstance(error, Exception):
                logger.error("%s failed: %s", runner.label, error)
            future.set_exception(error)

    threading.Thread(target=run_variant, daemon=True).start()
    return future


def _merge_summaries(summaries: Mapping[str, Any]) -> dict[str, Any]:
    """Combine the runs' summaries, renaming each stage to `LABEL/STAGE`."""
    merged: dict[str, Any] = {"seconds": {}, "evals": {}, "outputs": {}}
    for label, summary in summaries.items():
        for key, entries in merged.items():
            entries.update({f"{label}/{stage}": value for stage, value in summary[key].items()})
    return merged
