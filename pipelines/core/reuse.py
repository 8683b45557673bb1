"""Decides whether a stage reuses an output, resumes one, starts a new one or is rejected. Writes nothing."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from infra.storage.files import list_files
from pipelines.core.context import MissingStageOutputError, ReusePolicy, RunContext
from pipelines.core.deletion import is_partly_deleted
from pipelines.core.job import Job
from pipelines.core.outputs import (
    IN_PROGRESS_FILE,
    MANIFEST_FILE,
    SCRATCH_DIRECTORY,
    Output,
    OutputName,
    drop_superseded,
)
from pipelines.data.frame_datasets import FrameDataset
from prospect.errors import CorruptFileError, InputError
from prospect.settings import hash_json

DATA_SUFFIXES = ".parquet", ".safetensors"


@dataclass(frozen=True)
class Target:
    """The directory of a stage's output."""

    stage_directory: Path
    name: OutputName
    output: Output | None = None
    """The verified output in the directory. None if the stage has not finished."""

    @property
    def directory(self) -> Path:
        return self.stage_directory / str(self.name)


def get_fingerprint(made_from: dict[str, Any]) -> str:
    """Return the fingerprint of the inputs `made_from`, which starts the name of their output."""
    return hash_json(made_from)[:12]


def collect_fingerprint_inputs(job: Job) -> dict[str, Any]:
    """Return the settings and input checksums that the output of `job` depends on.

    Up to 0.4.0 they covered extra files in a checkpoint, such as a README.md. If an output with such a
    fingerprint exists, those inputs are returned.
    """
    made_from = {**job.stage.get_fingerprint_fields(), **job.get_fingerprint_inputs()}
    stored_fingerprints = {name.fingerprint for name in _list_output_names(job)}
    uses_checkpoints = {"checkpoint", "checkpoints"} & type(job.stage).model_fields.keys()
    if not uses_checkpoints or not stored_fingerprints or get_fingerprint(made_from) in stored_fingerprints:
        return made_from
    job.context.hashes_extra_files = True
    try:
        legacy_made_from = {**job.stage.get_fingerprint_fields(), **job.get_fingerprint_inputs()}
    finally:
        job.context.hashes_extra_files = False
    return legacy_made_from if get_fingerprint(legacy_made_from) in stored_fingerprints else made_from


def resolve_target(job: Job, made_from: dict[str, Any]) -> Target:
    """Return where the output of `job`, with the fingerprint inputs `made_from`, is or will be.

    Raises `CorruptFileError` if a finished output is corrupt, and `InputError` if it is stale or lacks
    something that the stage requires, unless the run's `reuse_policy` allows a new directory.
    """
    policy = job.context.reuse_policy
    stage_directory = job.context.root / job.name
    current_name = OutputName(get_fingerprint(made_from), job.hash_source())
    names = [name for name in _list_output_names(job) if name.fingerprint == current_name.fingerprint]
    last_version = max((name.version for name in names if name.source == current_name.source), default=0)
    target = Target(stage_directory, current_name._replace(version=last_version or 1))
    if last_version <= 1 and policy.stale != "redo" and not has_work(target.directory):
        other_targets = [Target(stage_directory, name) for name in names if name != target.name]
        target = _select_stale_target(other_targets, policy) or target
    try:
        return replace(target, output=_load_output(job, target.directory, job.name in policy.remake))
    except (CorruptFileError, InputError):
        if job.name not in policy.remake:
            raise
    return Target(stage_directory, current_name._replace(version=last_version + 1))


def load_excluded_output(job: Job) -> None:
    """Add the output of a stage that `context.only` excludes to `context.outputs`, if it has a usable one."""
    context = job.context
    # Once the selected stage has run, the others matter to the summary alone.
    with suppress(InputError if context.only in context.outputs else MissingStageOutputError):
        try:
            output = resolve_target(job, collect_fingerprint_inputs(job)).output
            if output:
                context.outputs[job.name] = output
        except CorruptFileError as error:
            context.corrupt_outputs[job.name] = error


def find_output_problems(context: RunContext) -> list[InputError]:
    """Return the errors that running `context.jobs` would raise for existing outputs, each with its `stage`.

    A stage is not checked if one of its inputs does not exist yet, because its fingerprint is unknown. Fills
    `context.outputs` with the outputs that would be reused.
    """
    problems: list[InputError] = []
    try:
        context.reuse_policy.check_stage_names(context.get_selected_stages())
    except InputError as error:
        problems.append(error)
    for job in [] if context.problems else context.jobs.values():
        problem = _find_output_problem(job)
        if problem:
            problem.stage = job.name
            problems.append(problem)
        if job.name == context.only:
            break
    return problems


def format_corruption(context: RunContext, error: CorruptFileError) -> str:
    """Return the message of `error`, followed by how to recover without modifying a finished output."""
    for name in context.jobs:
        for directory in error.path.parents:
            if directory.parent == context.root / name and OutputName.from_text(directory.name):
                return f"{error} Nothing was changed. Restore it, or {_format_remake_advice(name)}"
    return f"{error} Restore it, or move its directory away and rerun the command that made it."


def _find_output_problem(job: Job) -> InputError | None:
    context = job.context
    try:
        if context.only not in (None, job.name):
            load_excluded_output(job)
            return None
        output = resolve_target(job, collect_fingerprint_inputs(job)).output
        if output:
            is_complete = job.is_output_complete(output)
            if is_complete or job.PRODUCT == "latents":  # Otherwise its files will change.
                context.outputs[job.name] = output
    except MissingStageOutputError as error:
        return error if context.only else None
    except CorruptFileError as error:
        return InputError(format_corruption(context, error))
    except InputError as error:
        return error
    return None


def _format_remake_advice(stage_name: str) -> str:
    return f"pass --remake {stage_name} to run that stage again in a new directory."


def _list_output_names(job: Job) -> list[OutputName]:
    directories = (job.context.root / job.name).glob("*")
    names = (OutputName.from_text(directory.name) for directory in directories)
    return [name for name in names if name]


def _select_stale_target(targets: list[Target], policy: ReusePolicy) -> Target | None:
    """The newest of `targets` that has any work, preferring finished ones."""
    candidates = {target.directory: target for target in targets if has_work(target.directory)}
    if not candidates:
        return None
    latest_directory = max(drop_superseded(candidates), key=_get_recency)
    if policy.stale is None:
        raise InputError(
            f"The source code has changed since {latest_directory} was made. "
            "Pass --stale keep to reuse it, or --stale redo to write a new output next to it."
        )
    return candidates[latest_directory]


def has_work(directory: Path) -> bool:
    """Return whether the output `directory` is finished, or has data that an attempt can resume from."""
    if (directory / MANIFEST_FILE).is_file():
        return True
    return bool(_list_data_files(directory)) and not is_partly_deleted(directory)


def _list_data_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.suffix in DATA_SUFFIXES]


def _get_recency(directory: Path) -> tuple[bool, float]:
    is_finished = (directory / MANIFEST_FILE).is_file()
    paths = [directory / MANIFEST_FILE] if is_finished else _list_data_files(directory)
    return is_finished, max(path.stat().st_mtime for path in paths)


def _load_output(job: Job, directory: Path, verifies_frames: bool) -> Output | None:
    try:
        output = Output.find_finished(directory)
    except InputError as error:
        raise InputError(f"{error}\nRestore it, or {_format_remake_advice(job.name)}") from None
    if output is None:
        if _has_lost_manifest(directory) and not is_partly_deleted(directory):
            raise CorruptFileError(directory / MANIFEST_FILE, "it is missing")
        return None
    output.verify_checksums()
    output.verify_nested_files()
    if verifies_frames and job.PRODUCT in ("trajectories", "questions"):
        FrameDataset.open([directory]).verify_frames()
    try:
        if job.context.only in (None, job.name):
            job.check_reuse(output)
    except InputError as error:
        raise InputError(f"{error} Or {_format_remake_advice(job.name)}") from None
    return output


def _has_lost_manifest(directory: Path) -> bool:
    """Whether `directory`, which has no manifest, has final files and no sign of an interrupted stage."""
    if not any(path.suffix in DATA_SUFFIXES for path in list_files(directory)):
        return False
    return not (directory / IN_PROGRESS_FILE).is_file() and not (directory / SCRATCH_DIRECTORY).is_dir()
