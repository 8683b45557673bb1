"""`prospect submit`: ships this code, the plugins and a recipe to a Ray cluster, and runs them there."""

import json
import logging
import re
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from infra.cluster.jobs import RayJobClient
from infra.storage.paths import CREDENTIALS_PATTERN
from pipelines.config.recipe import Recipe
from pipelines.core.source import COMMIT_VARIABLE, PACKAGES, SOURCE_ROOT, get_code_version
from pipelines.orchestration.job_environment import FORWARDED_VARIABLES
from prospect.errors import InputError, ProspectError
from prospect.plugin_sources import copy_plugins
from prospect.plugins import TRUST_VARIABLE, list_trusted_paths
from prospect.settings import hash_json

logger = logging.getLogger(__name__)

SUMMARY_PREFIX = '{"checkpoint": '
"""The start of the line that `--json` prints in a job's log."""


class Submission:
    """Manages the single job that writes to `root` on the cluster of `client`."""

    def __init__(self, client: RayJobClient, root: Path) -> None:
        self._client = client
        self._root = str(root)

    @classmethod
    def from_address(cls, address: str, root: Path) -> Self:
        """Connect to the Ray dashboard whose URL is `address`."""
        if not re.match("https?://", address) or CREDENTIALS_PATTERN.search(address):
            raise InputError("--address is the URL of Ray's dashboard, such as http://127.0.0.1:8265.")
        return cls(RayJobClient.from_address(address), root)

    def start_job(
        self, command: str, recipe: Recipe, options: Sequence[str], environment: Mapping[str, str]
    ) -> str:
        """Submit `prospect COMMAND RECIPE OPTIONS`, unless an identical job is running. Returns its ID."""
        fields = recipe.model_dump(mode="json", exclude_unset=True)
        code_version = get_code_version()
        variables = dict(environment)
        if commit := code_version.get("commit"):
            variables[COMMIT_VARIABLE] = commit
        if trusted_paths := list_trusted_paths():
            variables.setdefault(TRUST_VARIABLE, ",".join(trusted_paths))
        assigned_variables = {
            name: value for name, value in environment.items() if name not in FORWARDED_VARIABLES
        }
        request = [fields, list(recipe.stages), options, assigned_variables, code_version["source"]]
        with tempfile.TemporaryDirectory() as temporary_directory:
            code_directory = Path(temporary_directory)
            request_hash = hash_json(*request, copy_plugins(code_directory))
            if running_job_id := self._find_identical_job(request_hash):
                logger.info("Found the job %s.", running_job_id)
                return running_job_id
            for package in PACKAGES:
                shutil.copytree(
                    SOURCE_ROOT / package,
                    code_directory / package,
                    ignore=shutil.ignore_patterns("__pycache__"),
                )
            (code_directory / "recipe.yaml").write_text(yaml.safe_dump(fields, sort_keys=False))
            metadata = {"root": self._root, "request": request_hash}
            script = self._build_script(command, options)
            job_id = self._client.submit_job(script, code_directory, variables, metadata)
        logger.info("Submitted the job %s.", job_id)
        return job_id

    def follow_job(self, job_id: str) -> dict[str, Any]:
        """Print the job's log until it ends. Returns its summary, or raises with its exit code."""
        summary: dict[str, Any] = {}
        partial_line = ""

        def handle_output(text: str) -> None:
            nonlocal partial_line
            *lines, partial_line = (partial_line + text).split("\n")
            for line in lines:
                if line.startswith(SUMMARY_PREFIX):
                    summary.update(json.loads(line))
                else:
                    logger.info("%s", line)

        try:
            exit_code = self._client.follow_job(job_id, handle_output)
        except KeyboardInterrupt:
            logger.info("The job goes on. Add --stop to end it.")
            raise
        if exit_code:
            error = ProspectError(f"The job {job_id} ended with the status {exit_code}.")
            error.exit_code = exit_code
            raise error
        return summary

    def stop_job(self) -> str:
        """Stop the running job, wait for it to end, and return its ID."""
        running_job = self._client.find_running_job(self._root)
        if not running_job:
            raise InputError(f"No job is running in {self._root}.")
        job_id = str(running_job.submission_id)
        self._client.stop_job(job_id)
        logger.info("Stopped the job %s. Submit again to resume.", job_id)
        return job_id

    def _find_identical_job(self, request_hash: str) -> str | None:
        """Return the ID of the running job, if any. Raises `InputError` if it runs another request."""
        running_job = self._client.find_running_job(self._root)
        if not running_job:
            return None
        if (running_job.metadata or {}).get("request") != request_hash:
            raise InputError(
                f"The job {running_job.submission_id} is running other settings or code in {self._root}. "
                "End it with --stop, or choose another --out."
            )
        return str(running_job.submission_id)

    def _build_script(self, command: str, options: Sequence[str]) -> str:
        arguments = shlex.join(["--json", f"--out={self._root}", *options])
        # If the cluster mounts the current directory, relative paths resolve as they do locally.
        return (
            f'recipe="$PWD/recipe.yaml"; cd {shlex.quote(str(Path.cwd()))} 2>/dev/null; '
            f'exec python -P -m pipelines {command} "$recipe" {arguments}'
        )
