"""Tracks a root as one MLflow run, with a child run for each stage.

Only the driver writes, from a background thread, so a slow or unavailable server never blocks a stage.
"""

import collections
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from infra.storage.files import write_bytes
from prospect.errors import StorageError
from prospect.settings import flatten_mapping

if TYPE_CHECKING:
    from infra.tracking.mlflow_store import MlflowStore

BACKLOG_FILE = "mlflow-backlog.json"
FLUSH_TIMEOUT_SECONDS = 60.0
"""How long a finished run waits for an unresponsive server to accept another record."""

Record = tuple[str, Any, Any]
"""A pending write: its kind, its stage (None for the root's run) and its content.

Records are stored as JSON in `BACKLOG_FILE`, so the names of the kinds must not change.
"""


class StageLog:
    """Queues the metrics and artifacts of one stage's MLflow run."""

    def __init__(self, send: Callable[[Record], None], stage: tuple[str, ...]) -> None:
        self._send = send
        self._stage = stage

    def log_metrics(self, values: Mapping[str, Any], step: int) -> None:
        """Log the numeric entries of the nested mapping `values` at `step`."""
        numbers = {
            key: value for key, value in flatten_mapping(dict(values)) if isinstance(value, int | float)
        }
        self._send(("metrics", self._stage, [numbers, int(time.time() * 1000), step]))

    def log_artifact(self, file: Path) -> None:
        """Attach `file` to the stage's run."""
        self._send(("artifact", self._stage, str(file)))


class Tracker:
    """A context manager that sends records to MLflow.

    Records that an outage leaves unsent are saved in `root`, and the next run there sends them.
    """

    _store: "MlflowStore"

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        """`warn` receives a message about each outage and each dropped record."""
        self._root = root
        self._backlog_path = root / BACKLOG_FILE
        self._warn = warn
        self._records: collections.deque[Record] = collections.deque()
        self._closing = threading.Event()
        self._is_unavailable = False
        self._thread = threading.Thread(target=self._send_records, daemon=True)

    def __enter__(self) -> Self:
        from infra.tracking.mlflow_store import MlflowStore  # MLflow takes seconds to import.

        self._store = MlflowStore.open(self._root)
        if self._backlog_path.is_file():
            self._records += json.loads(self._backlog_path.read_bytes())
        self._records.append(("status", None, "RUNNING"))
        self._thread.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._records.append(("status", None, _get_final_status(error)))
        self._closing.set()
        previous_count = None
        while self._thread.is_alive():
            pending_count = len(self._records)
            if pending_count == previous_count:
                break
            previous_count = pending_count
            self._thread.join(FLUSH_TIMEOUT_SECONDS)
        with suppress(StorageError):  # This error would hide the one that ended the run.
            unsent_records = list(self._records)
            if unsent_records:
                write_bytes(self._backlog_path, json.dumps(unsent_records).encode())
                self._warn(
                    f"MLflow lacks {len(unsent_records):,} records. Run the same command again to send them."
                )
            else:
                self._backlog_path.unlink(missing_ok=True)

    @contextmanager
    def track_stage(
        self,
        name: str,
        identity: str,
        settings: dict[str, Any],
        tags: dict[str, Any],
        group: tuple[str, ...] = (),
    ) -> Iterator[StageLog]:
        """Yield the log of a stage's run, and record its `settings`, `tags` and final status.

        A stage with the same `name` and `identity` continues the same run. `group` is the name and identity
        of the stage to nest it under.
        """
        stage = (name, identity, *group)
        error = None
        self._records += [("describe", stage, [settings, tags]), ("status", stage, "RUNNING")]
        try:
            yield StageLog(self._records.append, stage)
        except BaseException as caught:
            error = type(caught)
            raise
        finally:
            self._records.append(("status", stage, _get_final_status(error)))

    def _send_records(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._closing.wait(2.0 if self._is_unavailable else 0.2)
            try:
                while self._records:
                    self._write_record(*self._records[0])
                    self._records.popleft()
                self._store.upload_database(force=is_closing)
                self._is_unavailable = False
            except Exception as error:  # Report only the type, because the message may contain a password.
                if not self._is_unavailable:
                    self._warn(f"MLflow is out of reach ({type(error).__name__}). The run continues.")
                self._is_unavailable = True

    def _write_record(self, kind: str, stage: Any, content: Any) -> None:
        """Write one record. If an available server rejects it twice, drop it so that it blocks no others."""
        writers: dict[str, Callable[[str, Any], None]] = {
            "status": self._store.set_status,
            "describe": self._store.log_description,
            "metrics": self._store.log_metrics,
            "artifact": self._store.log_artifact,
        }
        for _ in range(2):
            try:
                run_id = self._store.get_run_id(tuple(stage) if stage else None)
                writers[kind](run_id, content)
                return
            except Exception as error:
                error_name = type(error).__name__
                self._store.check_connection()
        self._warn(f"MLflow refused a record of the kind {kind!r} ({error_name}).")


def _get_final_status(error: type[BaseException] | None) -> str:
    if error is None:
        return "FINISHED"
    return "KILLED" if issubclass(error, KeyboardInterrupt) else "FAILED"
