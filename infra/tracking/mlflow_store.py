"""Writes to the MLflow server at `MLFLOW_TRACKING_URI` or, without one, to a SQLite database in the root."""

import json
import logging
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.utils.validation import MAX_TAG_VAL_LENGTH
from sqlalchemy import URL

from infra.storage.files import download_cached, write_bytes
from infra.storage.paths import get_s3_path, resolve_path
from prospect.settings import flatten_mapping, hash_json

EXPERIMENT = "prospect"
DATABASE_FILE = "mlflow.db"
UPLOAD_INTERVAL_SECONDS = 60.0
"""The time between uploads of the database to a root on S3."""


def get_local_tracking_uri(root: Path) -> str:
    """Return the URI of the SQLite database in the local directory `root`."""
    return URL.create("sqlite", database=str(root / DATABASE_FILE)).render_as_string()


class MlflowStore:
    """The MLflow runs of one root. Every write is idempotent."""

    def __init__(self, root: Path, server_uri: str | None) -> None:
        self._root = root
        self._server_uri = server_uri
        self._run_ids: dict[tuple[str, ...] | None, str] = {}
        self._database_directory = root
        self._last_upload_time = time.monotonic()
        self._temporary_directory: tempfile.TemporaryDirectory[str] | None = None

    @classmethod
    def open(cls, root: Path) -> Self:
        """Return the store of `root`. A database on S3 is downloaded, because SQLite needs a local file."""
        logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # Failures are reported as exceptions.
        store = cls(root, os.environ.get("MLFLOW_TRACKING_URI"))
        if get_s3_path(root) and not store._server_uri:
            store._temporary_directory = tempfile.TemporaryDirectory(prefix="prospect-")
            store._database_directory = Path(store._temporary_directory.name)
            if (root / DATABASE_FILE).is_file():
                write_bytes(store._database_directory / DATABASE_FILE, (root / DATABASE_FILE).read_bytes())
        return store

    def get_run_id(self, stage: tuple[str, ...] | None) -> str:
        """Return the id of the MLflow run of `stage`, or of the root if it is None. Creates a missing run.

        `stage` is a name and an identity, followed by those of each enclosing stage.
        """
        if stage not in self._run_ids:
            if stage:
                name = stage[0]
                parent_id = self.get_run_id(stage[2:] or None)
                tags = {"mlflow.parentRunId": parent_id, "identity": hash_json(parent_id, *stage[:2])}
            else:
                name = self._root.name
                tags = {"identity": hash_json(str(self._root))}
            runs = self._client.search_runs([self._experiment_id], f"tags.identity = '{tags['identity']}'")
            run = runs[0] if runs else self._client.create_run(self._experiment_id, tags=tags, run_name=name)
            self._run_ids[stage] = run.info.run_id
        return self._run_ids[stage]

    def check_connection(self) -> None:
        """Raise an exception if MLflow is unavailable."""
        self._client.get_run(self.get_run_id(None))

    def log_description(self, run_id: str, content: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """Log `content`, a pair of settings and tags. Tags with an empty value are omitted."""
        settings, tags = content
        texts = {
            key: value if isinstance(value, str) else json.dumps(value)
            for key, value in tags.items()
            if value
        }
        self._client.log_batch(
            run_id,
            params=[Param(key, str(value)) for key, value in flatten_mapping(settings)],
            tags=[RunTag(key, text[:MAX_TAG_VAL_LENGTH]) for key, text in texts.items()],
        )

    def set_status(self, run_id: str, status: str) -> None:
        """Set the run's status to `RUNNING`, `FINISHED`, `FAILED` or `KILLED`."""
        if status == "RUNNING":
            self._client.update_run(run_id, status=status)
        else:
            self._client.set_terminated(run_id, status)

    def log_metrics(self, run_id: str, content: tuple[dict[str, float], int, int]) -> None:
        """Log `content`: the values by metric name, a timestamp in milliseconds and the step."""
        values, timestamp_ms, step = content
        self._client.log_batch(
            run_id, metrics=[Metric(key, value, timestamp_ms, step) for key, value in values.items()]
        )

    def log_artifact(self, run_id: str, file: str) -> None:
        """Attach `file`, a local path or an `s3://` URL, to the run."""
        self._client.log_artifact(run_id, download_cached(resolve_path(file)))

    def upload_database(self, force: bool) -> None:
        """Copy the database to a root on S3, if `force` is set or the upload interval has passed."""
        is_interval_over = time.monotonic() - self._last_upload_time > UPLOAD_INTERVAL_SECONDS
        if self._database_directory != self._root and (force or is_interval_over):
            write_bytes(self._root / DATABASE_FILE, (self._database_directory / DATABASE_FILE).read_bytes())
            self._last_upload_time = time.monotonic()

    @cached_property
    def _client(self) -> MlflowClient:
        if not self._server_uri and not (self._database_directory / DATABASE_FILE).is_file():
            # Create the database elsewhere first, because a partly initialized one cannot be opened.
            with tempfile.TemporaryDirectory(prefix="prospect-") as directory:
                MlflowClient(get_local_tracking_uri(Path(directory))).search_experiments()
                write_bytes(
                    self._database_directory / DATABASE_FILE, Path(directory, DATABASE_FILE).read_bytes()
                )
        return MlflowClient(self._server_uri or get_local_tracking_uri(self._database_directory))

    @cached_property
    def _experiment_id(self) -> str:
        artifact_uri = None if self._server_uri else (self._root / "mlflow").as_uri()
        experiment = self._client.get_experiment_by_name(EXPERIMENT)
        if not experiment:
            return self._client.create_experiment(EXPERIMENT, artifact_uri)
        if artifact_uri not in (None, experiment.artifact_location):
            # The root has moved, and MLflow has no API for changing the artifact location.
            with closing(sqlite3.connect(self._database_directory / DATABASE_FILE)) as database, database:
                database.execute(
                    "UPDATE experiments SET artifact_location = ? WHERE name = ?", (artifact_uri, EXPERIMENT)
                )
        return experiment.experiment_id
