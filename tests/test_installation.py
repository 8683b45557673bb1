"""The installed package, the `doctor` and `ui` commands, and the settings reference."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from infra.cluster.host import get_host_memory_bytes
from infra.tracking.tracker import Tracker
from pipelines.cli import main
from pipelines.core.installation import TRAINING_MODULES
from pipelines.core.source import PACKAGES, SOURCE_ROOT
from pipelines.reference import render_reference
from tests.cluster.services import find_free_port, is_responding, list_process_tree, wait_until
from tests.model.tiny import TinyModel
from tests.pipelines.commands import PROSPECT


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory],
        cwd=SOURCE_ROOT,
        check=True,
    )
    return next(directory.glob("*.whl"))


@pytest.mark.integration
def test_wheel_contains_package_data_and_license(wheel):
    packaged_names = set(zipfile.ZipFile(wheel).namelist())
    files = (path for package in PACKAGES for path in (SOURCE_ROOT / package).rglob("*.*"))
    assert {str(path.relative_to(SOURCE_ROOT)) for path in files if path.suffix != ".pyc"} <= packaged_names
    assert any(name.endswith("/LICENSE") for name in packaged_names)


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_new_environment_serves_without_extra_and_trains_with_it(wheel, tmp_path, source):
    def run_program(program, *arguments):
        return subprocess.run(
            [tmp_path / "env/bin" / program, *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    def install_package(extra):
        url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{SOURCE_ROOT}"
        result = run_program(
            "pip", "install", f"--constraint={SOURCE_ROOT}/constraints.txt", f"prospect{extra} @ {url}"
        )
        assert result.returncode == 0, result.stderr
        return {
            package["name"].lower()
            for package in json.loads(run_program("pip", "list", "--format=json").stdout)
        }

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    if source == "wheel":
        assert install_package("").isdisjoint(TRAINING_MODULES)
        assert "needs the `train` extra" in run_program("prospect", "run", "smoke", "--out=run").stderr
        assert run_program("prospect", "doctor").returncode == 0
        TinyModel().save_checkpoint(tmp_path / "checkpoint")
        port = find_free_port()
        token = f"--token-file={tmp_path}/token"
        with subprocess.Popen(
            [tmp_path / "env/bin/prospect", "serve", tmp_path / "checkpoint", f"--port={port}", token]
        ) as server:
            try:
                wait_until(lambda: server.poll() is not None or is_responding(port, "/health"))
                assert server.poll() is None
            finally:
                server.terminate()
    assert install_package("[train]") >= set(TRAINING_MODULES)
    smoke = run_program("prospect", "run", "smoke", "--out=run")
    assert smoke.returncode == 0, smoke.stderr
    assert "<video" in Path(smoke.stderr.rpartition("Report: ")[2].strip()).read_text()


@pytest.mark.parametrize(
    "command", [["run", "smoke"], ["sweep", "smoke", "--over=table2"], ["plan", "smoke"]]
)
def test_command_without_train_extra_names_missing_module(monkeypatch, tmp_path, capsys, command):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert main([*command, f"--out={tmp_path}"]) == 2
    assert "needs the `train` extra, and deepspeed cannot be found" in capsys.readouterr().err


@pytest.mark.integration
def test_doctor_reports_fix_for_each_fault(monkeypatch, tmp_path, capsys):
    assert main(["doctor", f"--out={tmp_path}/new/root"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == [
        "versions", "gpu", "gl", "habitat", "memory", "disk", "storage", "tracking",
    ]  # fmt: skip
    assert not list(tmp_path.iterdir())

    monkeypatch.setitem(sys.modules, "peft", None)
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{find_free_port()}")
    (tmp_path / "file").touch()
    assert main(["doctor", f"--out={tmp_path}/file/root", f"--python={sys.executable}", "--json"]) == 2
    captured = capsys.readouterr()
    fixes = (
        "pip install '.[train]'",
        "apt-get install",
        "Install it there",
        "another --out",
        "Start that server",
    )
    for fix, problem in zip(fixes, json.loads(captured.out)["problems"], strict=True):
        assert fix in problem
    assert "hunter2" not in captured.out + captured.err


@pytest.mark.parametrize(
    ("membership", "limit_files"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("4:memory:/job\n1:cpu:/job", {"memory/memory.limit_in_bytes": "1000"}),
    ],
)
def test_host_memory_is_capped_by_ancestor_cgroups(tmp_path, membership, limit_files):
    (tmp_path / "cgroup").write_text(membership)
    assert get_host_memory_bytes(tmp_path, tmp_path / "cgroup") == psutil.virtual_memory().total
    for name, content in limit_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert get_host_memory_bytes(tmp_path, tmp_path / "cgroup") == 1000


@pytest.mark.integration
def test_ui_serves_root_on_loopback(tmp_path):
    assert main(["ui", str(tmp_path)]) == 2
    with Tracker(tmp_path, print):
        port = find_free_port()
    ui = psutil.Popen([PROSPECT, "ui", tmp_path, f"--port={port}"], cwd=tmp_path, stderr=subprocess.DEVNULL)
    try:
        wait_until(
            lambda: is_responding(port, "/api/2.0/mlflow/experiments/get-by-name?experiment_name=prospect"),
            120,
        )
        sockets = [socket for process in list_process_tree(ui) for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    finally:
        for process in list_process_tree(ui):
            process.kill()


def test_settings_page_matches_generated_reference():
    assert (SOURCE_ROOT / "docs/settings.md").read_text() == render_reference()
