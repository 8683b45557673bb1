"""Models in MLflow's model registry, which are written `models:/NAME/VERSION` or `models:/NAME@ALIAS`."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from infra.storage.download_cache import ensure_entry
from infra.storage.files import get_scratch_directory
from infra.storage.paths import CREDENTIALS_PATTERN
from prospect.errors import InputError, ProspectError
from prospect.settings import hash_json

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

REGISTRY_PREFIX = "models:/"
EXPERIMENT = "prospect-models"
"""The experiment whose runs store the files of model versions. It also names their directory with SQLite."""
ARTIFACT_DIRECTORY = "checkpoint"
MAX_DESCRIPTION_LENGTH = 5000
"""The size of the registry's column, which PostgreSQL and MySQL enforce."""
_REFERENCE_PATTERN = re.compile(r"(\w[\w .-]*)(?:/([1-9][0-9]*|latest)|@([A-Za-z0-9_-]+))?")
_INPUT_ERROR_CODES = (
    "RESOURCE_DOES_NOT_EXIST",
    "INVALID_PARAMETER_VALUE",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
)


@dataclass(frozen=True)
class RegisteredModel:
    """A registered model, and its `version` or `alias`. With neither, it is the latest version."""

    name: str
    version: str | None = None
    alias: str | None = None

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse `models:/NAME`, with an optional `/VERSION`, `/latest` or `@ALIAS`, or raise `InputError`."""
        match = _REFERENCE_PATTERN.fullmatch(text.removeprefix(REGISTRY_PREFIX))
        if not match or re.fullmatch(r"latest|v[0-9]+", match[3] or "", re.IGNORECASE):
            raise InputError(
                f"{text!r} is not of the form models:/NAME, models:/NAME/VERSION or models:/NAME@ALIAS. "
                "MLflow reserves the aliases `latest` and `v` followed by a number."
            )
        return cls(match[1], None if match[2] == "latest" else match[2], match[3])

    def __str__(self) -> str:
        selector = f"@{self.alias}" if self.alias else f"/{self.version}" if self.version else ""
        return REGISTRY_PREFIX + self.name + selector

    def download_files(self, file_names: Collection[str]) -> tuple[Self, Path]:
        """Download those of `file_names` that exist. Returns this model at its version, and the directory."""
        with _translate_errors(f"Cannot download {self}"):
            client = _connect_client(create_database=False)
            from mlflow.artifacts import download_artifacts, list_artifacts

            model_version = self._find_version(client)
            version = str(model_version.version)
            source_uri = client.get_model_version_download_uri(self.name, version)
            artifacts = list_artifacts(source_uri, tracking_uri=client.tracking_uri)
            sizes = {Path(artifact.path).name: artifact.file_size or 0 for artifact in artifacts}
            sizes = {name: size for name, size in sizes.items() if name in file_names}
            if not sizes:
                raise InputError(f"{self} has no checkpoint files, or this machine cannot read them.")

            def download_to(directory: Path) -> None:
                for name in sizes:
                    uri = f"{source_uri.rstrip('/')}/{name}"
                    download_artifacts(uri, dst_path=str(directory), tracking_uri=client.tracking_uri)

            entry = get_scratch_directory() / hash_json(source_uri, model_version.creation_timestamp, sizes)
            ensure_entry(entry, sum(sizes.values()), download_to)
        return replace(self, version=version, alias=None), entry

    def upload_files(self, files: Mapping[str, Path], description: str, tags: Mapping[str, str]) -> Self:
        """Register `files`, keyed by their own names, as a new version that gets `alias`, and return it."""
        with _translate_errors(f"Cannot upload to {self}"):
            client = _connect_client(create_database=True)
            _ensure_registered_model(client, self.name)
            run = client.create_run(_ensure_experiment(client), run_name=self.name).info
            status = "FAILED"
            try:
                for path in files.values():
                    client.log_artifact(run.run_id, str(path), ARTIFACT_DIRECTORY)
                status = "FINISHED"
            finally:
                client.set_terminated(run.run_id, status)
            source_uri = f"{run.artifact_uri}/{ARTIFACT_DIRECTORY}"
            model_version = client.create_model_version(
                self.name,
                source_uri,
                run.run_id,
                dict(tags),
                description=description[:MAX_DESCRIPTION_LENGTH],
            )
            version = str(model_version.version)
            if self.alias:
                client.set_registered_model_alias(self.name, self.alias, version)
        return replace(self, version=version, alias=None)

    def _find_version(self, client: "MlflowClient") -> "ModelVersion":
        if self.alias:
            return client.get_model_version_by_alias(self.name, self.alias)
        if self.version:
            return client.get_model_version(self.name, self.version)
        versions = client.get_registered_model(self.name).latest_versions
        if not versions:
            raise InputError(f"{self} has no versions.")
        return max(versions, key=lambda model_version: int(model_version.version))


def _connect_client(create_database: bool) -> "MlflowClient":
    """Without a configured URI, MLflow would create a database in the working directory."""
    registry_uri = os.environ.get("MLFLOW_REGISTRY_URI") or os.environ.get("MLFLOW_TRACKING_URI")
    if not registry_uri:
        raise InputError(
            "A models:/ reference needs a registry. Set MLFLOW_REGISTRY_URI or MLFLOW_TRACKING_URI to an "
            "MLflow server's URL, or to sqlite:///FILE."
        )
    database = _get_sqlite_path(registry_uri)
    if database and not create_database and not database.is_file():
        raise InputError(f"The model registry {database} does not exist. Check its URI.")
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.CRITICAL)  # Failures are reported as exceptions.
    return MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or registry_uri, registry_uri)


def _get_sqlite_path(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///"):
        return None
    from sqlalchemy import make_url

    return Path(make_url(uri).database or "").absolute()


def _ensure_registered_model(client: "MlflowClient", name: str) -> None:
    from mlflow import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def _ensure_experiment(client: "MlflowClient") -> str:
    """Return the id of `EXPERIMENT`. With SQLite, MLflow's default location is the working directory."""
    if experiment := client.get_experiment_by_name(EXPERIMENT):
        return experiment.experiment_id
    database = _get_sqlite_path(client.tracking_uri)
    return client.create_experiment(EXPERIMENT, database.with_name(EXPERIMENT).as_uri() if database else None)


@contextmanager
def _translate_errors(summary: str) -> Iterator[None]:
    """Convert an invalid or rejected request to `InputError`, and any other failure to `ProspectError`."""
    try:
        yield
    except ProspectError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{summary}: {error.name} is not installed. Install the `train` extra.") from None
    except Exception as error:  # MLflow passes on the errors of its database and artifact store.
        error_code = getattr(error, "error_code", None)
        error_class = InputError if error_code in _INPUT_ERROR_CODES else ProspectError
        raise error_class(f"{summary}: {CREDENTIALS_PATTERN.sub('://', str(error))}") from None
