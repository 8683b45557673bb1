"""The smoke recipe's first checkpoint followed by an `rl` stage, on two Ray nodes with its root on S3."""

import json
import threading

import pytest

from infra.storage.paths import resolve_path
from pipelines.core.curves import read_curves
from tests.cluster.jobs import INPUT_DIRECTORIES, STAGE_1_ARGUMENTS, copy_root

pytestmark = pytest.mark.faults

RL_STAGE = {
    "kind": "rl",
    "episodes": "houses",
    "checkpoint": "train1",
    "steps": 6,
    "groups": 4,
    "group_size": 4,
    "episodes_per_scene": 2,
    "max_steps": 24,
    "rewards": {"distance": 1},
    "learning_rate": 1e-4,
    "simulators": 1,
    "snapshot_every": 2,
    "validation": {"episodes": "unseen", "every": 3, "max_steps": 16},
}
ARGUMENTS = [*STAGE_1_ARGUMENTS, f"stages.rl={json.dumps(RL_STAGE)}"]
RL_REFERENCE_ROOT = "s3://lab/rl-reference"


@pytest.fixture(scope="module")
def rl_reference_job(submit, reference_job):
    copy_root(reference_job, resolve_path(RL_REFERENCE_ROOT), *INPUT_DIRECTORIES, "train1")
    job = submit(*ARGUMENTS, f"--out={RL_REFERENCE_ROOT}").wait_for_exit()
    assert job.code == 0, job.stderr
    return job


def test_rl_on_two_nodes_with_s3_updates_and_validates(rl_reference_job):
    output = rl_reference_job.get_output("rl")
    assert (output.manifest.result["steps"], output.manifest.result["skipped_steps"]) == (6, 0)
    assert output.manifest.result["best"]["step"] in (3, 6)
    parent_files = rl_reference_job.get_output("train1").manifest.files
    assert output.manifest.files["policy.safetensors"] != parent_files["policy.safetensors"]


def test_rl_with_killed_worker_resumes_and_matches_reference(
    submit, reference_job, rl_reference_job, cluster, s3, prefix
):
    copy_root(reference_job, prefix, *INPUT_DIRECTORIES, "train1")
    worker_killed = threading.Event()

    def inject_fault(request):
        is_upload = request.method == "PUT" and request.key.endswith("rank-1.safetensors")
        if is_upload and "/step-4-" in request.key and not worker_killed.is_set():
            cluster.find_sender(request).kill()
            worker_killed.set()
            return "drop"
        return None

    s3.proxy.fault = inject_fault
    job = submit(*ARGUMENTS, f"--out={prefix}")
    output = job.get_output("rl")
    expected = rl_reference_job.get_output("rl")
    assert worker_killed.is_set()
    assert "Resuming after step 2," in job.stderr
    assert output.manifest.files == expected.manifest.files
    assert output.manifest.result == expected.manifest.result
    assert read_curves(output.directory)["reward"] == read_curves(expected.directory)["reward"]
