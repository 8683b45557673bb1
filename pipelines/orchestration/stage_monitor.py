"""Reports one stage of a run to the root's status and log, and locates its errors."""

import copy
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipelines.core.dependencies import get_output_key
from pipelines.core.job import Job
from pipelines.core.outputs import Output
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.status_file import ProgressRecord, describe_failure
from prospect.errors import CorruptFileError, ProspectError, StorageError
from prospect.settings import hash_json

EXECUTION_SETTINGS = {"resources", "simulator", "cache", "shared_caches"}
"""The recipe's settings that are in no fingerprint, but can decide whether a stage fails."""


def get_stage_key(label: str, stage_name: str) -> str:
    """Return a stage's name in the status and the summary. `label` is empty outside a sweep."""
    return f"{label}/{stage_name}" if label else stage_name


class StageMonitor:
    """Reports on `job`, which belongs to the run `label` in `environment`."""

    def __init__(self, job: Job, label: str, environment: RunEnvironment) -> None:
        self._job = job
        self._label = label
        self._environment = environment
        self._key = get_stage_key(label, job.name)
        self._log: str | None = None

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        """Record an error from the block as the stage's, and add the variant, stage and log to it."""
        try:
            yield
        except BaseException as error:
            self._environment.status.update_stage(self._key, **describe_failure(error))
            if isinstance(error, ProspectError):
                error.stage = error.stage or self._job.name
                error.variant = self._label or None
                error.log = error.log or self._log
            elif isinstance(error, Exception):
                error.add_note(f"In stage {self._key}." + (f" Log: {self._log}" if self._log else ""))
            raise

    @contextmanager
    def record_attempt(self, directory: Path) -> Iterator[None]:
        """Record that the block writes the output `directory`, and tag its lines in the log.

        If another run of the sweep has failed on that output with the same settings, its error is raised.
        """
        job = self._job
        environment = self._environment
        log_file = environment.log_file
        output_key = get_output_key(directory)
        run_settings = job.context.recipe.model_dump(mode="json", include=EXECUTION_SETTINGS)
        attempt_id = hash_json(output_key, job.stage.model_dump(mode="json"), run_settings)
        self._log = str(log_file.path)
        if attempt_id in environment.failures:
            environment.status.update_stage(self._key, output=output_key)
            raise copy.copy(environment.failures[attempt_id])
        environment.status.start_stage(self._key, output_key, log_file.path.name)
        log_file.append_driver_text(self._key, f"Started {directory}")
        try:
            with log_file.activate_tag(self._key):
                yield
        except ProspectError as error:
            log_file.append_driver_text(self._key, f"Failed: {error}")
            if not isinstance(error, StorageError | CorruptFileError):
                environment.failures[attempt_id] = error
            raise
        except Exception as error:
            log_file.append_driver_text(self._key, f"Failed: {traceback.format_exc()}")
            environment.failures[attempt_id] = ProspectError(describe_failure(error)["error"])
            raise
        log_file.append_driver_text(self._key, "Finished")

    def record_progress(self, completed: int, total: int, unit: str, seconds_remaining: float | None) -> None:
        """Record the state of the stage's progress bar."""
        progress = ProgressRecord(
            completed=completed, total=total, unit=unit, seconds_remaining=seconds_remaining
        )
        self._environment.status.update_stage(self._key, progress=progress)

    def record_output(self, output: Output, is_reused: bool) -> None:
        """Record that the stage has ended with `output`."""
        job = self._job
        is_complete = is_reused or job.PRODUCT == "latents" or job.is_output_complete(output)
        self._environment.status.update_stage(
            self._key,
            state="finished" if is_complete else "incomplete",
            output=get_output_key(output.directory),
            previous_output=None,
            reused=is_reused,
            summary=job.format_summary(output.manifest.result),
        )
