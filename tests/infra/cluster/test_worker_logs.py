"""The workers' output is recorded under the run's root, and stays off the terminal."""

import subprocess
import sys
import threading

import pytest
from ray._private.ray_logging import global_worker_stdstream_dispatcher

from infra.cluster import log_file, worker_logs
from infra.cluster.log_file import LOG_DIRECTORY, open_log_file, select_tagged_lines
from infra.cluster.log_tags import TAG_MARKER
from infra.cluster.worker_logs import record_worker_logs
from infra.storage.paths import resolve_path
from prospect.errors import StorageError

FAILING_RUN = """
import gc, logging, pathlib, sys, ray
from pipelines.orchestration.environment import RunEnvironment

@ray.remote
def write_output():
    assert gc.get_threshold()[0] == 100_000
    print("printed on stdout")
    print("printed on stderr", file=sys.stderr)
    logging.getLogger("pipelines.example").info("logged at INFO")
    logging.getLogger("pipelines.example").debug("logged at DEBUG")

with RunEnvironment(pathlib.Path(sys.argv[1])) as environment:
    environment.nodes
    ray.get(write_output.remote())
    raise SystemExit(7)
"""


@pytest.fixture(autouse=True)
def _shorten_waits(monkeypatch, tmp_path):
    monkeypatch.setattr(worker_logs, "DRAIN_SECONDS", 0)
    monkeypatch.setattr(log_file, "UPLOAD_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def run_failing_block(root):
    with open_log_file(root) as log, record_worker_logs(log):
        global_worker_stdstream_dispatcher.emit({"ip": "127.0.0.1", "pid": 7, "lines": ["a line"]})
        raise ValueError("the run's error")


@pytest.mark.integration
def test_worker_logs_of_failed_run_are_in_root_and_not_on_terminal(tmp_path):
    result = subprocess.run([sys.executable, "-c", FAILING_RUN, tmp_path], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (7, "", "")
    (path,) = (tmp_path / LOG_DIRECTORY).iterdir()
    content = path.read_text()
    for expected in "printed on stdout", "printed on stderr", "INFO pipelines.example: logged at INFO":
        assert content.count(expected) == 1, content
    assert "logged at DEBUG" not in content


def test_record_worker_logs_without_output_creates_no_file(tmp_path):
    with open_log_file(tmp_path) as log, record_worker_logs(log):
        pass
    assert not list(tmp_path.iterdir())


def test_record_worker_logs_on_s3_uploads_after_failure(monkeypatch, tmp_path):
    uploads = {}
    monkeypatch.setattr(log_file, "write_bytes", lambda path, content: uploads.update({str(path): content}))
    with pytest.raises(ValueError, match="the run's error"):
        run_failing_block(resolve_path("s3://bucket/run"))
    ((url, content),) = uploads.items()
    assert url.startswith(f"s3://bucket/run/{LOG_DIRECTORY}/")
    assert content.endswith(b" 127.0.0.1 pid=7 a line\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("delay_seconds", [0, 60], ids=["fails", "hangs"])
def test_record_worker_logs_with_unavailable_s3_keeps_local_copy(
    monkeypatch, tmp_path, caplog, delay_seconds
):
    test_ended = threading.Event()

    def fail_upload(_path, _content):
        test_ended.wait(delay_seconds)
        raise StorageError("S3 is unavailable.")

    monkeypatch.setattr(log_file, "write_bytes", fail_upload)
    with pytest.raises(ValueError, match="the run's error"):
        run_failing_block(resolve_path("s3://bucket/run"))
    test_ended.set()
    (local_copy,) = tmp_path.iterdir()
    assert "a line" in local_copy.read_text()
    assert str(local_copy) in caplog.text


def test_record_worker_logs_with_unwritable_directory_only_warns(tmp_path, caplog):
    (tmp_path / LOG_DIRECTORY).touch()
    with pytest.raises(ValueError, match="the run's error"):
        run_failing_block(tmp_path)
    assert "is incomplete" in caplog.text


def test_log_file_with_concurrent_stages_attributes_lines_by_worker(tmp_path):
    with open_log_file(tmp_path) as log, log.activate_tag("a b/train"):
        log.append_worker_lines("node pid=raylet", False, ["while one stage runs"])
        with log.activate_tag("c/train"):
            log.append_worker_lines("node pid=1", False, [f"{TAG_MARKER}a b/train", "first"])
            log.append_worker_lines("node pid=1", False, [f"no newline{TAG_MARKER}c/train", "reused process"])
            log.append_worker_lines("node pid=raylet", False, ["while two stages run"])
    lines = log.path.read_text().splitlines()

    def select_texts(tag):
        return [line.partition("] ")[2] for line in select_tagged_lines(lines, [tag])]

    assert select_texts("a b/train") == ["while one stage runs", "first", "no newline"]
    assert select_texts("c/train") == ["reused process"]
    assert lines[-1].endswith("pid=raylet while two stages run")
