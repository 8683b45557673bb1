"""Runs a recipe's stages in order, skipping those whose output exists."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import remove_directory, translate_write_errors, write_json
from pipelines.core.context import RunContext
from pipelines.core.dependencies import Attempt, record_inputs
from pipelines.core.job import Job
from pipelines.core.outputs import (
    CORRUPT_SUFFIX,
    IN_PROGRESS_FILE,
    MANIFEST_FILE,
    SCRATCH_DIRECTORY,
    Manifest,
    Output,
    hash_files,
    list_nested_files,
    list_other_files,
    quarantine_file,
)
from pipelines.core.progress import Progress
from pipelines.core.reuse import (
    Target,
    collect_fingerprint_inputs,
    format_corruption,
    get_fingerprint,
    load_excluded_output,
    resolve_target,
)
from pipelines.core.source import get_code_version
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.job_registry import add_jobs, format_problems, tag_errors_with_stage
from pipelines.orchestration.run_summary import build_summary, update_summary
from pipelines.orchestration.stage_monitor import StageMonitor, get_stage_key
from pipelines.teacher_cache.directories import save_markers
from prospect.errors import CorruptFileError, InputError, ProspectError, StorageError

logger = logging.getLogger(__name__)


class PipelineRunner:
    """Runs the jobs of `context`. `label` names the run within a sweep, and is otherwise empty."""

    def __init__(self, context: RunContext, label: str = "") -> None:
        self.context = context
        self.label = label

    @classmethod
    def from_context(cls, context: RunContext, label: str = "") -> Self:
        """Check the recipe and the workers' nodes, without writing anything, or raise `InputError`."""
        add_jobs(context)
        if context.problems:
            raise InputError(format_problems(context))
        return cls(context, label)

    def run_recipe(self) -> dict[str, Any]:
        """Lock the root and run the stages. Returns the summary, which is also written to `summary.json`."""
        with RunEnvironment(self.context.root) as environment:
            environment.status.add_stages(self.list_stage_keys())
            summary = self.run_stages(environment)
            return update_summary(environment.root, summary, self.context.recipe.stages)

    def run_stages(self, environment: RunEnvironment) -> dict[str, Any]:
        """Run or reuse each selected stage in `environment`, and return the summary of their outputs."""
        self.context.revisions.save_pins()
        for name, job in self.context.jobs.items():
            if self.context.only in (None, name):
                monitor = StageMonitor(job, self.label, environment)
                with monitor.record_failure(), self._quarantine_corrupt_files():
                    self._run_or_reuse_stage(job, environment, monitor)
                    save_markers(self.context.cache)
            else:
                with tag_errors_with_stage(name), self._quarantine_corrupt_files():
                    load_excluded_output(job)
        return build_summary(self.context.outputs)

    def list_stage_keys(self) -> list[str]:
        """Return the names of the selected stages in the root's status."""
        return [get_stage_key(self.label, name) for name in self.context.get_selected_stages()]

    def build_pools(self, environment: RunEnvironment) -> dict[str, WorkerPoolSpec]:
        """Return each selected stage's pool. A stage that cannot fit raises before any earlier one runs."""
        nodes = environment.nodes
        pools = {}
        for name, job in self.context.jobs.items():
            if self.context.only in (None, name):
                with tag_errors_with_stage(name):
                    pools[name] = job.resources.build_pool(nodes)
        return pools

    def list_announcements(self) -> list[str]:
        """Return the lines that the stages print after the run, such as the path of a report."""
        return [
            line
            for name, output in self.context.outputs.items()
            for line in self.context.jobs[name].list_announcements(output)
        ]

    @contextmanager
    def _quarantine_corrupt_files(self) -> Iterator[None]:
        """Quarantine a corrupt file only if it belongs to the teacher cache or to an unfinished stage."""
        try:
            yield
        except CorruptFileError as error:
            if self._is_disposable(error.path):
                with suppress(StorageError, OSError):  # It may be read-only.
                    quarantine_file(error.path)
                    raise ProspectError(
                        f"{error} Its name now ends in {CORRUPT_SUFFIX}. "
                        "Restore it, or run again to recompute it."
                    ) from None
            raise ProspectError(format_corruption(self.context, error)) from None

    def _is_disposable(self, path: Path) -> bool:
        for directory in path.parents:
            if directory == self.context.cache:
                return True
            if directory.parent.parent == self.context.root and (directory / IN_PROGRESS_FILE).is_file():
                return not (directory / MANIFEST_FILE).is_file()
        return False

    def _run_or_reuse_stage(self, job: Job, environment: RunEnvironment, monitor: StageMonitor) -> None:
        fingerprint_inputs = collect_fingerprint_inputs(job)
        with environment.get_output_lock(self.context.root / job.name / get_fingerprint(fingerprint_inputs)):
            target = resolve_target(job, fingerprint_inputs)
            output = target.output
            reused = output is not None and job.is_output_complete(output)
            if output is None or not reused:
                output = self._execute_stage(job, fingerprint_inputs, target, environment, monitor)
        self.context.outputs[job.name] = output
        monitor.record_output(output, reused)
        if not (reused and self.label):
            status = "kept" if reused else f"{output.manifest.seconds:.0f} s"
            logger.info(
                "%-15s %7s  %s", self._get_title(job), status, job.format_summary(output.manifest.result)
            )

    def _get_title(self, job: Job) -> str:
        return f"{self.label}: {job.name}" if self.label else job.name

    def _execute_stage(
        self,
        job: Job,
        fingerprint_inputs: dict[str, Any],
        target: Target,
        environment: RunEnvironment,
        monitor: StageMonitor,
    ) -> Output:
        pool = self.build_pools(environment)[job.name]
        directory = target.directory
        provenance: dict[str, Any] = {
            "recipe": self.context.recipe.model_dump(mode="json", exclude_unset=True),
            "code": get_code_version(),
            "parent": job.get_parent_checkpoint(),
        }
        source_files = job.hash_source_files()
        inputs = record_inputs(job.list_input_directories(), directory)
        # A finished `cache` stage only refills the store, which is outside its directory.
        finished_output = target.output if job.PRODUCT == "latents" else None
        group = (self.label, "variant") if self.label else ()
        with (
            environment.reserve_resources(pool),
            monitor.record_attempt(directory),
            environment.tracker.track_stage(
                job.name, directory.name, fingerprint_inputs, provenance, group
            ) as stage_log,
        ):
            if not finished_output:
                _mark_in_progress(directory, inputs)
            progress = Progress(self._get_title(job), stage_log, bool(self.label), monitor.record_progress)
            start_time = time.monotonic()
            result = job.write_output(directory, pool, progress)
            seconds = round(time.monotonic() - start_time, 2)
            stage_log.log_metrics({**result, "seconds": seconds}, 0)
        manifest = Manifest(
            product=job.PRODUCT,
            fingerprint=target.name.fingerprint,
            source=target.name.source,
            made_from=fingerprint_inputs,
            files=hash_files(directory, job.PRODUCT),
            nested_files=list_nested_files(directory),
            result=result,
            seconds=seconds,
            finished_at=datetime.now(UTC),
            inputs=inputs,
            other_files=list_other_files(directory, job.PRODUCT),
            source_files=source_files,
            **provenance,
        )
        output = Output(directory, manifest)
        if not finished_output:
            output.write_manifest()
            (directory / IN_PROGRESS_FILE).unlink(missing_ok=True)
            remove_directory(directory / SCRATCH_DIRECTORY)
        return output


def _mark_in_progress(directory: Path, inputs: list[str]) -> None:
    """Also remove the manifest of an incomplete output, such as a partial evaluation, so that it resumes."""
    write_json(directory / IN_PROGRESS_FILE, Attempt(inputs=inputs).model_dump())
    with translate_write_errors(directory):
        (directory / MANIFEST_FILE).unlink(missing_ok=True)
