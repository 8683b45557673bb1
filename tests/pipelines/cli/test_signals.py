"""A signal ends a command, whatever its stages are doing, and leaves no temporary directory."""

import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import ray

from infra.cluster.parallel_map import map_tasks
from pipelines.cli import main
from pipelines.cli.signals import TerminationHandler
from pipelines.generate import GenerateJob
from pipelines.train import launch

TIMEOUT_SECONDS = 240


@pytest.fixture(autouse=True)
def _restore_handlers():
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGHUP, signal.SIGTERM)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.integration
def test_closed_terminal_ends_run_and_removes_temporary_directories(tmp_path, tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("temporary")
    terminal, child_terminal = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "pipelines", "run", "demo", "simulator.backend=builtin", f"--out={tmp_path}"],
        # Ray's socket paths would be too long under TMPDIR.
        env=os.environ | {"TMPDIR": str(temporary_directory), "RAY_TMPDIR": "/tmp"},
        stdout=child_terminal,
        stderr=child_terminal,
        start_new_session=True,
    )
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not any(tmp_path.glob("houses/*/scenes/houses/*.glb")):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert list(temporary_directory.glob("prospect-*"))
        os.close(terminal)
        for _ in range(2):  # The shell and the kernel each signal the whole process group.
            os.killpg(process.pid, signal.SIGHUP)
            time.sleep(0.05)
        assert process.wait(TIMEOUT_SECONDS) == 128 + signal.SIGHUP
    finally:
        process.kill()
        os.close(child_terminal)
    assert not list(temporary_directory.glob("prospect-*"))


def test_sighup_stays_ignored_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    handler = TerminationHandler()
    handler.register_signals()
    signal.raise_signal(signal.SIGHUP)
    assert handler.received_signal is None


def run_sweep(root_directory, *overrides):
    options = ["simulator.backend=builtin", *overrides, f"--out={root_directory}", "--over=both"]
    return main(["sweep", "smoke", *options])


@pytest.mark.integration
def test_sigterm_stops_sweep_that_is_restarting_training_workers(root, tmp_path, monkeypatch):
    attempt_count = 0

    def fail_to_train(*_):
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        raise ray.train.TrainingFailedError("The worker died.")

    for name in "houses", "unseen", "demonstrations", "cache1", "latents":
        shutil.copytree(root / name, tmp_path / name)
    monkeypatch.setattr(launch, "_fit_trainer", fail_to_train)
    assert run_sweep(tmp_path) == 128 + signal.SIGTERM
    assert attempt_count == 1


@pytest.mark.integration
def test_sigterm_stops_sweep_whose_worker_reports_no_progress(tmp_path, monkeypatch):
    worker_seconds = 60
    start_times = []

    def wait_for_worker(_job, _directory, pool, _progress):
        start_times.append(time.monotonic())
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        list(map_tasks(functools.partial(functools.partial, time.sleep), [worker_seconds], pool))

    monkeypatch.setattr(GenerateJob, "write_output", wait_for_worker)
    assert run_sweep(tmp_path) == 128 + signal.SIGTERM
    assert time.monotonic() - start_times[0] < worker_seconds
