"""`prospect status` and `prospect logs`, and the errors that point to them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra.storage.locking import lock_output_directory
from pipelines.cli import main
from pipelines.core.outputs import locate_output
from pipelines.orchestration import status_file
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.logs import read_logs
from pipelines.orchestration.runner import PipelineRunner
from pipelines.orchestration.status import get_status
from prospect.errors import InputError, ProspectError, StorageError
from tests.cluster.services import wait_until
from tests.pipelines.orchestration.text_stages import (
    build_chain,
    build_context,
    convert_to_0_5_0,
    raise_in_stage,
    run_json_command,
    run_stages,
    run_text_command,
    use_no_services,
)

UNUSED_PID = 2**22 + 1
"""Above Linux's highest PID."""


def get_states(root):
    status = get_status(root)
    return status["state"], {name: stage["state"] for name, stage in status["stages"].items()}


def test_status_of_running_command_has_progress_and_is_killed_without_driver(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(status_file, "WRITE_INTERVAL_SECONDS", 0)
    may_continue = threading.Event()
    path = tmp_path / "status.json"
    with ThreadPoolExecutor(1) as executor:
        run = executor.submit(run_stages, tmp_path, build_chain(), on_write=lambda _: may_continue.wait())
        try:
            wait_until(lambda: path.exists() and '"completed": 2' in path.read_text(), 30)
            assert get_states(tmp_path) == ("running", {"first": "running", "second": "pending"})
            assert "2/4 steps" in run_text_command(capsys, "status", tmp_path)
            running_status = json.loads(path.read_text())
        finally:
            may_continue.set()
        run.result()
    assert get_states(tmp_path) == ("finished", {"first": "finished", "second": "finished"})

    path.write_text(json.dumps(running_status))  # What SIGKILL leaves.
    expected = "killed", {"first": "killed", "second": "pending"}
    assert get_states(tmp_path) == expected
    running_status["command"]["pid"] = UNUSED_PID
    path.write_text(json.dumps(running_status))
    with lock_output_directory(tmp_path):  # Such as by `gc`, or a lease that has not expired.
        assert get_states(tmp_path) == expected


def test_failed_stage_has_error_and_log_until_it_is_resumed(tmp_path, capsys):
    with pytest.raises(ProspectError) as failure:
        run_stages(
            tmp_path, build_chain(), on_write=raise_in_stage("second", ProspectError("No \x1b]0;loss."))
        )
    status = run_json_command(capsys, "status", tmp_path)
    stage = status["stages"]["second"]
    assert (status["state"], stage["state"], stage["error"]) == ("failed", "failed", "No \x1b]0;loss.")
    assert failure.value.format_with_location() == f"in stage second: No \x1b]0;loss.\nLog: {stage['log']}"
    for command in "status", "logs":
        assert "No \\x1b]0;loss." in run_text_command(capsys, command, tmp_path)

    run_stages(tmp_path, build_chain())
    assert get_states(tmp_path) == ("finished", {"first": "finished", "second": "finished"})
    logs = run_json_command(capsys, "logs", tmp_path, "second")
    assert sum("writing second" in line for line in logs["lines"]) == len(logs["files"]) == 2
    assert not any("writing first" in line for line in logs["lines"])
    assert read_logs(tmp_path, "first", tail=1)["lines"][0].endswith("[first] Finished")


def test_unexpected_exception_names_stage_and_logs_traceback(tmp_path):
    with pytest.raises(KeyError) as failure:
        run_stages(tmp_path, build_chain(), on_write=raise_in_stage("first", KeyError("head")))
    stage = get_status(tmp_path)["stages"]["first"]
    assert stage["error"] == "KeyError: 'head'"
    assert failure.value.__notes__ == [f"In stage first. Log: {stage['log']}"]
    assert any("in raise_error" in line for line in read_logs(tmp_path, "first")["lines"])


@pytest.mark.parametrize(("error_type", "expected_count"), [(ProspectError, 1), (StorageError, 2)])
def test_sweep_attempts_shared_stage_again_only_after_transient_error(tmp_path, error_type, expected_count):
    attempts = []

    def fail_stage(job):
        attempts.append(job.name)
        raise error_type("It failed.")

    with use_no_services(), RunEnvironment(tmp_path) as environment:
        for label in "a=1 seed 0", "b":
            runner = PipelineRunner(build_context(tmp_path, {"first": 1}, fail_stage), label)
            environment.status.add_stages(runner.list_stage_keys())
            with pytest.raises(error_type) as failure:
                runner.run_stages(environment)
            assert failure.value.format_with_location().startswith(f"variant {label}, in stage first: It")
    assert len(attempts) == expected_count
    assert get_states(tmp_path) == ("failed", {"a=1 seed 0/first": "failed", "b/first": "failed"})
    for name in "b", "b/first", "first":
        assert sum("It failed." in line for line in read_logs(tmp_path, name)["lines"]) == expected_count


def test_status_of_legacy_root_is_inferred_from_directories(tmp_path):
    run_stages(tmp_path, {"first": 1})
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, build_chain(), on_write=raise_in_stage("second", KeyboardInterrupt()))
    expected = "interrupted", {"first": "finished", "second": "interrupted"}
    assert get_states(tmp_path) == expected
    convert_to_0_5_0(tmp_path)
    assert get_states(tmp_path) == expected
    assert "cannot be told from the others" in read_logs(tmp_path, "first")["note"]


def test_status_marks_out_of_date_and_missing_outputs(tmp_path):
    run_stages(tmp_path, build_chain(1))
    (run_stages(tmp_path, build_chain(2), only="first")["first"] / "manifest.json").unlink()
    stages = get_status(tmp_path)["stages"]
    assert stages["first"]["state"] == "missing"
    assert stages["second"]["out_of_date"]


def test_stage_with_several_outputs_is_listed_with_dates_and_differing_settings(tmp_path, capsys):
    for steps in 1, 2:
        run_stages(tmp_path, {"first": steps})
    outputs = get_status(tmp_path)["outputs"]["first"]
    actual = [(output["settings"], output["current"]) for output in outputs]
    assert actual == [({"steps": 1}, False), ({"steps": 2}, True)]
    with pytest.raises(InputError, match=r"(?s)\d{4}-\d\d-\d\d [\d:]+  steps=2\n.* steps=1$"):
        locate_output(str(tmp_path / "first"))
    for arguments in ["status", tmp_path], ["inspect", tmp_path / "first"]:
        assert "  steps=2\n" in run_text_command(capsys, *arguments)


@pytest.mark.parametrize("command", ["status", "logs", "gc"])
def test_command_on_directory_that_is_no_root_is_rejected(tmp_path, command):
    assert main([command, str(tmp_path)]) == main([command, str(tmp_path / "missing")]) == 2
    assert not list(tmp_path.iterdir())


def test_logs_of_unknown_stage_suggests_name(tmp_path):
    run_stages(tmp_path, build_chain())
    with pytest.raises(InputError, match="Did you mean 'second'"):
        read_logs(tmp_path, "secnod")


def test_status_and_logs_of_smoke_root_have_every_stage(smoke, root):
    state, stage_states = get_states(root)
    assert state == "finished"
    assert stage_states.items() >= dict.fromkeys(smoke.summary["outputs"], "finished").items()
    assert any(" driver pid=" not in line for line in read_logs(root, "train1")["lines"])
