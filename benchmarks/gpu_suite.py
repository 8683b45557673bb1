"""python -m benchmarks.gpu_suite [STEP ...] [--out DIRECTORY], which `make test-gpu` runs.

Runs everything that needs a GPU, most important first, and rewrites `results.json` after each step.
"""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from infra.tracking.mlflow_store import get_local_tracking_uri
from pipelines.core.source import get_code_version

BENCHMARKS = "turn", "batch", "train", "cache"
STEPS = "tests", "smoke-7b", *BENCHMARKS
PACKAGES = "torch", "triton", "transformers", "peft", "deepspeed", "ray"
SERVICE_VARIABLES = "RAY_ADDRESS", "MLFLOW_TRACKING_URI"
"""Removed from each step's environment, so that the suite uses this machine only."""


def get_versions() -> dict[str, Any]:
    """Return the software versions and the hardware, for `results.json`."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return {
        "prospect": get_code_version(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in PACKAGES},
        "cuda": torch.version.cuda,
        "gpus": subprocess.check_output(query, text=True).splitlines(),
        "cpu_count": os.cpu_count(),
    }


def build_arguments(step: str, work_directory: Path) -> list[str]:
    """Return the interpreter's arguments for `step`, which writes under `work_directory`."""
    if step == "tests":
        files = sorted(map(str, Path("tests").rglob("test_gpu*.py")))
        workers = ["--numprocesses=auto", "--maxprocesses=14"]  # Compilation is most of their time.
        markers = ["-m", "not long and not faults"]  # The default also excludes integration tests.
        return ["-m", "pytest", *files, *workers, *markers, f"--junitxml={work_directory / 'junit.xml'}"]
    if step == "smoke-7b":
        return ["-m", "pipelines", "run", step, f"--out={work_directory / step}"]
    return ["-m", "benchmarks", step, "--size=paper", "--json"]


def read_figures(step: str, stdout: str, work_directory: Path) -> dict[str, Any]:
    """Return the measurements of a `step` that passed, from its `stdout` or its `work_directory`."""
    if step == "tests":
        counts = ElementTree.parse(work_directory / "junit.xml").getroot()[0].attrib
        return {name: int(counts[name]) for name in ("tests", "skipped")}
    if step == "smoke-7b":
        from mlflow import MlflowClient  # After `infra`, which turns its telemetry off.

        client = MlflowClient(get_local_tracking_uri(work_directory / step))
        runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        return {run.info.run_name: run.data.metrics for run in reversed(runs) if run.data.metrics}
    return json.loads(stdout)


def run_step(step: str, output_directory: Path) -> dict[str, Any]:
    """Run `step` in a new process, whose output goes to `STEP.log`. A failed step's files are kept."""
    work_directory = Path(tempfile.mkdtemp(prefix=f"{step}-", dir=output_directory)).resolve()
    command = [sys.executable, *build_arguments(step, work_directory)]
    start_time = time.monotonic()
    environment = {name: value for name, value in os.environ.items() if name not in SERVICE_VARIABLES}
    with (output_directory / f"{step}.log").open("w") as log:
        process = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment)
        log.write(process.stdout)
    result = {"passed": process.returncode == 0, "seconds": round(time.monotonic() - start_time, 1)}
    if process.returncode:
        return result
    figures = read_figures(step, process.stdout, work_directory)
    shutil.rmtree(work_directory)  # smoke-7b's checkpoint alone is 18 GB.
    return result | {"figures": figures}


def main() -> None:
    """Run the steps that the command line names, and exit with 1 if any failed."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_suite")
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"any of {', '.join(STEPS)} (default: all)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/test-gpu"), help="directory for results.json and logs"
    )
    arguments = parser.parse_args()
    unknown_steps = set(arguments.steps) - set(STEPS)
    if unknown_steps:
        parser.error(f"There is no step {min(unknown_steps)!r}. The steps are {', '.join(STEPS)}.")
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU. `prospect doctor` checks the driver.")

    arguments.out.mkdir(parents=True, exist_ok=True)
    results_path = arguments.out / "results.json"
    versions = get_versions()
    results = {}
    for step in arguments.steps or STEPS:
        result = run_step(step, arguments.out)
        results[step] = result
        results_path.write_text(json.dumps({"versions": versions, "steps": results}, indent=2))
        outcome = "passed" if result["passed"] else f"FAILED, see {arguments.out / step}.log"
        print(f"{step:<10}{result['seconds']:>6.0f} s  {outcome}", flush=True)
    print(f"Results: {results_path}")
    sys.exit(0 if all(result["passed"] for result in results.values()) else 1)


if __name__ == "__main__":
    main()
