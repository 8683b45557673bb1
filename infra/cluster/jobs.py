"""A client of the Ray Jobs API, which identifies a job by the root that it writes to."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from infra.environment import override_environment
from prospect.errors import InputError, ProspectError

STOP_TIMEOUT_SECONDS = 600
"""Seconds that a stopped job has to save a snapshot."""
STOPPED_EXIT_CODE = 143
"""The exit status of a process that SIGTERM ended."""


class RayJobClient:
    """Submits, follows and stops jobs through the Ray dashboard at `address`."""

    def __init__(self, address: str, client: JobSubmissionClient) -> None:
        self._address = address
        self._client = client

    @classmethod
    def from_address(cls, address: str) -> Self:
        """Connect with the token in `RAY_AUTH_TOKEN`, `RAY_AUTH_TOKEN_PATH` or `~/.ray/auth_token`."""
        # Several loggers of Ray's client set their own level to INFO, so the handler filters instead.
        for handler in logging.getLogger("ray").handlers:
            handler.setLevel(logging.WARNING)
        auth_mode = os.environ.get("RAY_AUTH_MODE", "token")
        # The two address variables would take precedence over `address`.
        with (
            _translate_errors(address),
            override_environment(RAY_ADDRESS=None, RAY_API_SERVER_ADDRESS=None, RAY_AUTH_MODE=auth_mode),
        ):
            return cls(address, JobSubmissionClient(address))

    def find_running_job(self, root: str) -> JobDetails | None:
        """Return the unfinished job that writes to `root`, if there is one."""
        with _translate_errors(self._address):
            jobs = (job for job in self._client.list_jobs() if not job.status.is_terminal())
            return next((job for job in jobs if (job.metadata or {}).get("root") == root), None)

    def submit_job(
        self, command: str, code_directory: Path, variables: Mapping[str, str], metadata: dict[str, str]
    ) -> str:
        """Submit `command` and return the job ID. Every user of the cluster can read all the arguments."""
        environment = {
            "working_dir": str(code_directory),
            "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS), **variables},
        }
        with _translate_errors(self._address):
            return self._client.submit_job(entrypoint=command, runtime_env=environment, metadata=metadata)

    def follow_job(self, job_id: str, on_output: Callable[[str], None]) -> int:
        """Pass the job's log, from its start, to `on_output`, and return the job's exit code."""

        async def stream_logs() -> None:
            async for text in self._client.tail_job_logs(job_id):
                on_output(text)

        with _translate_errors(self._address):
            asyncio.run(stream_logs())
            details = self._wait_for_job(job_id)
        if details.status == JobStatus.FAILED and details.driver_exit_code is None:
            raise ProspectError(f"Ray could not run the job: {details.message}")
        if details.status == JobStatus.STOPPED:
            return STOPPED_EXIT_CODE
        exit_code = details.driver_exit_code or 0
        return exit_code if exit_code >= 0 else 128 - exit_code  # A negative code is a signal number.

    def stop_job(self, job_id: str) -> None:
        """Stop the job and wait until it has ended."""
        with _translate_errors(self._address):
            self._client.stop_job(job_id)
            self._wait_for_job(job_id)

    def _wait_for_job(self, job_id: str) -> JobDetails:
        while True:
            details = self._client.get_job_info(job_id)
            if details.status.is_terminal():
                return details
            time.sleep(0.5)


@contextmanager
def _translate_errors(address: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise InputError(f"{address} requires the cluster's token. Set RAY_AUTH_TOKEN to it.") from None
    except (OSError, RuntimeError, aiohttp.ClientError) as error:
        raise ProspectError(
            f"Ray's dashboard at {address} failed or is out of reach: {error}\n"
            "A job that has started keeps running, and the same command reattaches to it."
        ) from None
