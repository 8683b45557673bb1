"""A root's `status.json`: the state of its latest command, and of each stage that any command has run."""

import json
import logging
import os
import socket
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel

from infra.cluster.host import get_process_namespace
from infra.storage.files import write_bytes
from pipelines.core.outputs import STATUS_FILE
from prospect.errors import InputError, ProspectError
from prospect.files import read_json

logger = logging.getLogger(__name__)

WRITE_INTERVAL_SECONDS = 1.0
"""The minimum time between two writes."""
FINAL_WRITE_TIMEOUT_SECONDS = 15.0
"""The maximum time for which unavailable storage delays the end of a command."""

State = Literal["pending", "running", "finished", "incomplete", "failed", "interrupted", "killed"]


class ProgressRecord(BaseModel):
    """The latest state of a stage's progress bar."""

    completed: int
    total: int
    unit: str
    seconds_remaining: float | None = None


class StageRecord(BaseModel):
    """A stage in the latest command that selected it."""

    state: State = "pending"
    output: str | None = None
    """The `STAGE/NAME` of its directory, once that is known."""
    previous_output: str | None = None
    """Its `output` in an earlier command, until it finishes in this one."""
    reused: bool = False
    started_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None
    progress: ProgressRecord | None = None
    summary: str | None = None
    error: str | None = None


class CommandRecord(BaseModel):
    """A command that locked the root, and its driver process."""

    id: str
    host: str
    pid: int
    process_namespace: str | None
    started_at: AwareDatetime
    ended_at: AwareDatetime | None = None
    state: State = "running"
    error: str | None = None


class StoredStatus(BaseModel):
    """The content of `status.json`."""

    format: Literal[1] = 1
    command: CommandRecord | None = None
    stages: dict[str, StageRecord] = {}
    """By stage name, which is `VARIANT/STAGE` in a sweep."""
    logs: dict[str, dict[str, list[str]]] = {}
    """For each output's `STAGE/NAME`, the names of the log files of its attempts, and its tags in each."""

    def mark_killed(self) -> None:
        """Change every `running` state to `killed`. Call this if the command's driver no longer exists."""
        for record in self.command, *self.stages.values():
            if record and record.state == "running":
                record.state = "killed"


def read_status_file(root: Path) -> StoredStatus:
    """Return the status of `root`, which is empty if it has no such file. Raises `InputError` if corrupt."""
    path = root / STATUS_FILE
    return read_json(path, StoredStatus) if path.is_file() else StoredStatus()


@contextmanager
def record_status(root: Path) -> Iterator["StatusRecorder"]:
    """Record the block as a command in `root`, which the caller has locked. A failed write only warns."""
    try:
        status = read_status_file(root)
    except InputError as error:
        logger.warning("%s\nThe new status has only this command's stages.", error)
        status = StoredStatus()
    status.mark_killed()
    status.stages = {
        name: record
        for name, record in status.stages.items()
        if record.state != "pending" or record.previous_output
    }
    command = CommandRecord(
        id=uuid.uuid4().hex,
        host=socket.gethostname(),
        pid=os.getpid(),
        process_namespace=get_process_namespace(),
        started_at=datetime.now(UTC),
    )
    recorder = StatusRecorder(root, status, command)
    # In a daemon thread, a write to unavailable storage delays neither the stages nor the exit.
    write_thread = threading.Thread(target=recorder.write_until_ended, daemon=True)
    write_thread.start()
    try:
        yield recorder
    except BaseException as error:
        recorder.end_command(error)
        raise
    else:
        recorder.end_command(None)
    finally:
        write_thread.join(FINAL_WRITE_TIMEOUT_SECONDS)
        if not recorder.is_saved:
            logger.warning("warning: %s could not be updated.", root / STATUS_FILE)


def describe_failure(error: BaseException) -> dict[str, Any]:
    """Return the `state` and the `error` of a stage or a command that ended with `error`."""
    if not isinstance(error, Exception):
        return {"state": "interrupted", "error": None}
    message = str(error) if isinstance(error, ProspectError) else f"{type(error).__name__}: {error}"
    return {"state": "failed", "error": message}


class StatusRecorder:
    """Adds the changes of `command` to `status`, from any thread."""

    def __init__(self, root: Path, status: StoredStatus, command: CommandRecord) -> None:
        self.is_saved = False
        """Whether the command's final state has been written."""
        self._root = root
        self._status = status.model_copy(update={"command": command})
        self._command = command
        self._stage_names: list[str] = []
        self._lock = threading.RLock()
        self._changed = threading.Event()
        self._ended = threading.Event()

    def add_stages(self, names: Iterable[str]) -> None:
        """Record that the command will run or reuse the stages `names`."""
        with self._lock:
            for name in names:
                previous = self._status.stages.get(name, StageRecord())
                previous_output = previous.output or previous.previous_output
                self._status.stages[name] = StageRecord(previous_output=previous_output)
                self._stage_names.append(name)
        self._changed.set()

    def update_stage(self, name: str, **fields: Any) -> None:
        """Set `fields` of the `StageRecord` of the stage `name`."""
        with self._lock:
            record = self._status.stages.get(name, StageRecord())
            self._status.stages[name] = record.model_copy(update=fields | {"updated_at": datetime.now(UTC)})
        self._changed.set()

    def start_stage(self, name: str, output: str, log_name: str) -> None:
        """Record that the stage `name` is writing `output`, with its name as the tag in `log_name`."""
        with self._lock:
            self._status.logs.setdefault(output, {}).setdefault(log_name, []).append(name)
            self.update_stage(name, state="running", output=output, started_at=datetime.now(UTC))

    def end_command(self, error: BaseException | None) -> None:
        """Record the end of the command, which raised `error` unless that is None."""
        with self._lock:
            states = {name: self._status.stages[name].state for name in self._stage_names}
            for name in (name for name in states if states[name] == "running"):
                self.update_stage(name, state="interrupted")  # A second interrupt abandons a sweep's threads.
            problems: list[State] = ["failed", "incomplete"]
            state = next((state for state in problems if state in states.values()), "finished")
            fields: dict[str, Any] = describe_failure(error) if error else {"state": state}
            fields["ended_at"] = datetime.now(UTC)
            self._status.command = self._command.model_copy(update=fields)
        self._ended.set()
        self._changed.set()

    def write_until_ended(self) -> None:
        """Write the file after each change, at most once per interval, until the command has ended."""
        has_written = False
        is_final = False
        while not is_final and self._changed.wait():
            self._changed.clear()
            is_final = self._ended.is_set()
            with self._lock:
                content = json.dumps(self._status.model_dump(mode="json")).encode()
            try:
                if has_written and self._is_taken_over():
                    return
                write_bytes(self._root / STATUS_FILE, content)
            except (ProspectError, OSError):
                self._changed.set()
            else:
                has_written = True
                self.is_saved = is_final
            self._ended.wait(WRITE_INTERVAL_SECONDS)

    def _is_taken_over(self) -> bool:
        """A driver that was paused for longer than its lease must not overwrite its successor's status."""
        with suppress(InputError):
            command = read_status_file(self._root).command
            return command is not None and command.id != self._command.id
        return False
