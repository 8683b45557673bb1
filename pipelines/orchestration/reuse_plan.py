"""`prospect plan --out`: what a run would do with each stage's existing outputs, and why."""

from contextlib import suppress
from typing import Any, Literal, TypedDict

from pipelines.core.context import RunContext
from pipelines.core.dependencies import get_output_key
from pipelines.core.job import Job
from pipelines.core.output_listing import DIGEST_PATTERN, format_value
from pipelines.core.outputs import Manifest
from pipelines.core.reuse import Target, collect_fingerprint_inputs, has_work, resolve_target
from pipelines.orchestration.inventory import StoredOutput, scan_root
from pipelines.orchestration.run_summary import read_summary
from prospect.errors import ProspectError
from prospect.settings import flatten_mapping

MAX_NAMED_FILES = 5
INPUT_NOUNS = {"recordings": "trajectories or questions", "code": "source code"}
"""Readable names of the fingerprint inputs that are checksums."""

Action = Literal["keep", "resume", "compute", "recompute", "reject", "skip", "unknown"]


class StagePlan(TypedDict):
    """What a run would do with one stage."""

    action: Action
    reasons: list[str]
    output: str | None
    """The directory that it would reuse or write, if its inputs exist."""


def plan_reuse(context: RunContext, has_invalid_inputs: bool) -> dict[str, StagePlan]:
    """Return the plan of each of `context.jobs`. Call `find_output_problems` first. Writes nothing."""
    if has_invalid_inputs:
        return {name: _build_plan("unknown", ["an input is missing or invalid"]) for name in context.jobs}
    outputs = scan_root(context.root)
    summary = read_summary(context.root)
    plans: dict[str, StagePlan] = {}
    for name, job in context.jobs.items():
        if context.only not in (None, name):
            plans[name] = _build_plan("skip", [f"--only selects {context.only}"])
            continue
        finished = [output for output in outputs.values() if output.stage == name and output.manifest]
        current_key = get_output_key(summary.outputs.get(name, ""))
        baseline = max(finished, key=lambda output: (output.key == current_key, output.time), default=None)
        plans[name] = _plan_stage(job, baseline, finished)
    return plans


def _build_plan(action: Action, reasons: list[str], target: Target | None = None) -> StagePlan:
    return {"action": action, "reasons": reasons, "output": str(target.directory) if target else None}


def _plan_stage(job: Job, baseline: StoredOutput | None, finished: list[StoredOutput]) -> StagePlan:
    """`baseline` is the stage's current output, and `finished` are all of its outputs."""
    context = job.context
    made_from = None
    target = None
    with suppress(ProspectError):  # An input does not exist yet, or `context.problems` has the error.
        made_from = collect_fingerprint_inputs(job)
        target = resolve_target(job, made_from)
    same_inputs = [
        output for output in finished if output.manifest and output.manifest.made_from == made_from
    ]
    baseline = max(same_inputs, key=lambda output: output.time, default=baseline)
    manifest = baseline.manifest if baseline else None
    if any(problem.stage == job.name for problem in context.problems):
        source_changes = _list_source_changes(job, manifest) if manifest and same_inputs else []
        return _build_plan("reject", source_changes or ["see its error"])
    if target and target.output:
        return _plan_finished_stage(job, target)
    if target and has_work(target.directory):
        return _build_plan("resume", ["an earlier attempt did not finish"], target)
    if manifest is None:
        return _build_plan("compute", ["it has no output yet"], target)
    if made_from is None:
        reasons = _list_changes(_get_known_settings(job), manifest.made_from, is_partial=True)
        pending_inputs = [name for name in job.list_input_stages() if name not in context.outputs]
        reasons += [f"its input {name} will change" for name in pending_inputs]
    else:
        reasons = _list_changes(made_from, manifest.made_from, is_partial=False)
    reasons += _list_source_changes(job, manifest)
    if target and target.name.version > 1 and job.name in context.reuse_policy.remake:
        reasons.append("its output is unusable, and --remake names it")
    return _build_plan("recompute", reasons or ["its output is missing"], target)


def _plan_finished_stage(job: Job, target: Target) -> StagePlan:
    assert target.output
    if not job.is_output_complete(target.output):
        reason = "the teacher cache lacks some latents" if job.PRODUCT == "latents" else "it is incomplete"
        return _build_plan("resume", [reason], target)
    source_changes = _list_source_changes(job, target.output.manifest)
    reasons = [f"--stale keep reuses it, although {change}" for change in source_changes]
    return _build_plan("keep", reasons or ["its settings, inputs and source code are unchanged"], target)


def _get_known_settings(job: Job) -> dict[str, Any]:
    """Return the fingerprint inputs that do not depend on the outputs of earlier stages."""
    card_fields = job.card.get_fingerprint_fields() if job.PRODUCT == "checkpoint" else {}
    return job.stage.get_fingerprint_fields() | card_fields


def _list_changes(made_from: dict[str, Any], stored: dict[str, Any], is_partial: bool) -> list[str]:
    """Describe how `made_from` differs from `stored`. If `is_partial`, it may lack top-level keys."""
    if is_partial:
        stored = {key: value for key, value in stored.items() if key in made_from}
    new_values = dict(flatten_mapping(made_from))
    old_values = dict(flatten_mapping(stored))
    changes = []
    for key in new_values | old_values:
        old_value = old_values.get(key)
        new_value = new_values.get(key)
        if old_value == new_value:
            continue
        if DIGEST_PATTERN.search(str(new_value)) or key in INPUT_NOUNS:
            changes.append(f"its {INPUT_NOUNS.get(key, key)} changed")
        else:
            changes.append(f"{key} changed from {format_value(old_value)} to {format_value(new_value)}")
    return changes


def _list_source_changes(job: Job, manifest: Manifest) -> list[str]:
    if job.hash_source() == manifest.source:
        return []
    digests = job.hash_source_files()
    stored_digests = manifest.source_files or digests  # Up to 0.5.0, the files are not recorded.
    names = sorted(name for name in digests | stored_digests if digests.get(name) != stored_digests.get(name))
    if len(names) > MAX_NAMED_FILES:
        names[MAX_NAMED_FILES:] = [f"and {len(names) - MAX_NAMED_FILES} more files"]
    return [f"its source code changed: {', '.join(names)}" if names else "its source code changed"]
