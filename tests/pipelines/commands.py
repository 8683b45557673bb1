"""Running commands as a user would, and reading what they wrote."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from safetensors.torch import load_file

from pipelines.cli import main

PROSPECT = Path(sys.executable).with_name("prospect")


@dataclass
class CompletedCommand:
    code: int = 0
    stdout: str = ""
    stderr: str = ""
    listeners: set = field(default_factory=set)
    """Every address that any of its processes was seen listening on."""
    bootstrap_config_presence: set = field(default_factory=set)

    @property
    def summary(self):
        assert self.code == 0, self.stderr
        return json.loads(self.stdout)

    def get_output(self, stage):
        return Path(self.summary["outputs"][stage])


def run_prospect(*arguments, cwd=None, watch=None):
    """`watch(process, finished)` is called twice a second while it runs."""
    finished = CompletedCommand()
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = psutil.Popen([PROSPECT, *map(str, arguments), "--json"], cwd=cwd, stdout=out, stderr=err)
        try:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    if watch:
                        watch(process, finished)
                with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                    process.wait(0.5)
        finally:
            if process.poll() is None:
                process.kill()
        out.seek(0), err.seek(0)
        finished.code, finished.stdout, finished.stderr = process.wait(), out.read(), err.read()
    return finished


def record_connections(process, finished):
    time.sleep(1.5)  # Looking is costly.
    for child in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            finished.listeners |= {
                c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN
            }
            if any(part.endswith("dashboard.py") for part in child.cmdline()) and "HOME" in child.environ():
                finished.bootstrap_config_presence.add(
                    Path(child.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
                )


def run_in_process(*arguments, out):
    """Run a command in this process, sharing one Ray. Returns each stage's directory."""
    assert main([*map(str, arguments), f"--out={out}"]) == 0
    return {
        name: Path(path) for name, path in json.loads((out / "summary.json").read_text())["outputs"].items()
    }


def read_result(directory):
    return json.loads((directory / "manifest.json").read_text())["result"]


def read_weights(directory):
    return {
        f"{p}.{name}": t
        for p in ("policy", "predictors")
        for name, t in load_file(directory / f"{p}.safetensors").items()
    }


def assert_same_weights(found, expected):
    """Updates are about 1e-3. In key biases, whose true gradient is zero, Adam amplifies rounding."""
    assert found.keys() == expected.keys()
    for name in found:
        loose = name.endswith(("k_proj.bias", "projk.bias", "qkv.bias"))
        assert (found[name] - expected[name]).abs().max() < (2e-4 if loose else 1e-5), name
