"""Runs `prospect` in the background while a test injects faults, and reads its outputs."""

import json
import os
import tempfile
from pathlib import Path

import psutil
from mlflow import MlflowClient

from infra.storage.files import write_bytes
from infra.storage.paths import resolve_path
from infra.storage.prefetching import map_io
from pipelines.config.loader import load_recipe
from pipelines.core.outputs import Output
from prospect.settings import hash_json
from tests.cluster.services import wait_until
from tests.pipelines.commands import PROSPECT

SMOKE_ARGUMENTS = "smoke", "simulator.backend=builtin", "stages.train1.log_every=1"
INPUT_DIRECTORIES = "houses", "unseen", "demonstrations", "cache1", "latents"
"""The directories of a root that `train1` needs. The last is the teacher cache."""
LATER_STAGES = [name for name in load_recipe("smoke").stages if name not in (*INPUT_DIRECTORIES, "train1")]
STAGE_1_ARGUMENTS = [*SMOKE_ARGUMENTS, *(f"stages.{name}=null" for name in LATER_STAGES)]
REFERENCE_ROOT = "s3://lab/reference"


class Command:
    """A `prospect` process in its own process group. Like `Popen`, it starts when it is constructed."""

    def __init__(self, *arguments, **variables):
        self._directory = tempfile.TemporaryDirectory()
        self._stdout_path = Path(self._directory.name, "stdout")
        self._stderr_path = Path(self._directory.name, "stderr")
        command = [PROSPECT, *map(str, arguments), "--json"]
        with self._stdout_path.open("w") as stdout, self._stderr_path.open("w") as stderr:
            self.process = psutil.Popen(
                command, stdout=stdout, stderr=stderr, env=os.environ | variables, process_group=0
            )

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    @property
    def summary(self):
        assert self.wait_for_exit().code == 0, self.stderr
        return json.loads(self._stdout_path.read_text())

    def get_output(self, stage):
        return Output.find_finished(resolve_path(self.summary["outputs"][stage]))

    def wait_until(self, condition):
        """Return the first true value of `condition()`. Fail if the command exits before that."""
        result = wait_until(lambda: condition() or self.process.poll() is not None, 600)
        assert self.process.poll() is None, self.stderr
        return result

    def wait_for_exit(self):
        try:
            self.code = self.process.wait(900)
        finally:
            if self.process.poll() is None:
                self.process.kill()
        return self


def copy_root(job, root, *stages):
    """Copy the directories `stages` from the root of the finished `job` to `root`."""
    source_root = job.get_output("houses").directory.parents[1]
    paths = [path for stage in stages for path in (source_root / stage).rglob("*")]
    list(
        map_io(
            lambda path: write_bytes(root / path.relative_to(source_root), path.read_bytes()),
            paths,
            source_root,
        )
    )


def corrupt_byte(path, position=0.5):
    """Flip one bit of the byte at `position`, a fraction of the file's length."""
    content = bytearray(path.read_bytes())
    content[int(len(content) * position)] ^= 1
    write_bytes(path, bytes(content))


def get_tracked_runs(uri, root):
    """Return an MLflow client, and the child runs of the single parent run of `root`, by stage name."""
    client = MlflowClient(uri)
    experiments = [client.get_experiment_by_name("prospect").experiment_id]
    (parent,) = client.search_runs(experiments, f"tags.identity = '{hash_json(str(root))}'")
    children = client.search_runs(experiments, f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert len({run.info.run_name for run in children}) == len(children)
    return client, {run.info.run_name: run for run in children}


def get_logged_losses(uri, root):
    """Return the set of (step, loss) pairs that any attempt at `train1` logged."""
    client, runs = get_tracked_runs(uri, root)
    return {
        (point.step, point.value) for point in client.get_metric_history(runs["train1"].info.run_id, "loss")
    }
