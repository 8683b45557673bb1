"""Corrupt, modified, shared and full storage, and Ctrl-C. Outputs must match the reference job's."""

import gzip
import io
import json
import os
import signal
import subprocess

import boto3
import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch

from infra.storage.files import write_bytes
from infra.storage.paths import resolve_path
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.core.outputs import Output
from tests.cluster.jobs import (
    INPUT_DIRECTORIES,
    LATER_STAGES,
    SMOKE_ARGUMENTS,
    STAGE_1_ARGUMENTS,
    Command,
    copy_root,
    corrupt_byte,
)
from tests.cluster.services import list_process_tree, wait_until
from tests.model.released import write_cut3r
from tests.model.tiny import CUT3R

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module", autouse=True)
def _stop_ray():
    yield
    ray.shutdown()


def run_command(*arguments, root):
    """Run a command in this process, on a private Ray cluster. Return each stage's `Output`."""
    assert main([*map(str, arguments), f"--out={root}"]) == 0
    directories = json.loads((root / "summary.json").read_bytes())["outputs"]
    return {name: Output.find_finished(resolve_path(directory)) for name, directory in directories.items()}


def locate_row_data(shard_path):
    """Return a position in the shard's second column. Its first, `key`, is never read."""
    content = shard_path.read_bytes()
    column = pq.read_metadata(io.BytesIO(content)).row_group(0).column(1)
    return (column.data_page_offset + column.total_compressed_size / 2) / len(content)


@pytest.mark.parametrize(
    ("pattern", "position"),
    [
        ("latents/*/*.parquet", "row"),
        ("latents/*/*.json", 0.5),
        ("demonstrations/*/frames/*.parquet", "row"),
        ("demonstrations/*/*.parquet", 0.99),
        ("train1/*/policy.safetensors", 0.5),
    ],
)
def test_run_with_corrupt_file_names_it_and_rerun_rebuilds_it(
    reference_job, prefix, capsys, pattern, position
):
    copy_root(reference_job, prefix, *INPUT_DIRECTORIES[:-1])
    if pattern.startswith("train1"):
        copy_root(reference_job, prefix, "train1")
    run_command("run", *STAGE_1_ARGUMENTS, "--only=cache1", root=prefix)
    corrupt_path = min(prefix.glob(pattern))
    corrupt_byte(corrupt_path, locate_row_data(corrupt_path) if position == "row" else position)
    assert main(["run", *STAGE_1_ARGUMENTS, f"--out={prefix}"]) == 1
    assert f"{corrupt_path} is corrupt" in capsys.readouterr().err
    is_cached = pattern.startswith("latents")
    assert corrupt_path.is_file() != is_cached  # Only the teacher cache's files are quarantined.
    options = [] if is_cached else [f"--remake={pattern.partition('/')[0]}"]
    for name, output in run_command("run", *STAGE_1_ARGUMENTS, *options, root=prefix).items():
        assert output.manifest.files == reference_job.get_output(name).manifest.files


def test_run_with_overwritten_inputs_recomputes_outputs(reference_job, prefix, tmp_path):
    houses = reference_job.get_output("unseen").directory
    episodes = prefix / "episodes.json.gz"
    content = json.loads(gzip.decompress((houses / "episodes.json.gz").read_bytes()))
    spatial = CUT3R | {"local_mem_depth": 2, "weights": str(prefix / "cut3r.pth")}
    recipe = {
        "extends": "smoke",
        "model": {"spatial": spatial},
        "data": {"mine": {"episodes": str(episodes), "scenes": str(houses / "scenes")}},
        "stages": dict.fromkeys(["houses", "unseen", "train1", *LATER_STAGES])
        | {"demonstrations": {"episodes": "mine"}},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    def run_with_inputs(*overrides, count=4, scale=1.0):
        write_bytes(
            episodes, gzip.compress(json.dumps({"episodes": content["episodes"][:count]}).encode(), mtime=0)
        )
        write_cut3r(tmp_path / "cut3r.pth")
        saved = torch.load(tmp_path / "cut3r.pth", weights_only=False)
        saved["model"] = {name: scale * tensor for name, tensor in saved["model"].items()}
        torch.save(saved, tmp_path / "cut3r.pth")
        write_bytes(prefix / "cut3r.pth", (tmp_path / "cut3r.pth").read_bytes())
        outputs = run_command(
            "run", tmp_path / "recipe.yaml", SMOKE_ARGUMENTS[1], *overrides, root=prefix / "run"
        )
        return outputs["demonstrations"].manifest.result, outputs["cache1"].manifest.result

    rollout_result, cache_result = run_with_inputs()
    assert run_with_inputs() == (rollout_result, cache_result)
    _, new_weights_result = run_with_inputs(scale=0.5)
    _, new_crop_result = run_with_inputs("model.spatial.crop=square")
    cache_results = cache_result, new_weights_result, new_crop_result
    assert len({result["teachers"] for result in cache_results}) == 3
    assert len({result["computed_frames"] for result in cache_results}) == 1
    larger_rollout_result, larger_cache_result = run_with_inputs(count=5)
    assert larger_rollout_result["usable"] == 5
    new_turn_count = larger_rollout_result["turns"] - rollout_result["turns"]
    assert larger_cache_result["computed_frames"] == new_turn_count + 1


def test_run_in_locked_root_is_rejected(submit, reference_job, prefix):
    copy_root(reference_job, prefix, *INPUT_DIRECTORIES)
    job = submit(*STAGE_1_ARGUMENTS, f"--out={prefix}")
    job.wait_until((prefix / ".lock").is_file)
    second = Command("run", *STAGE_1_ARGUMENTS, f"--out={prefix}").wait_for_exit()
    assert second.code == 2
    assert "Another run is using" in second.stderr
    assert job.get_output("train1").manifest.files == reference_job.get_output("train1").manifest.files


def create_credentials(user):
    """Return the AWS variables of a MinIO session that reads everything and writes only to `lab/USER`."""
    read_statement = {
        "Effect": "Allow",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": ["arn:aws:s3:::*"],
    }
    write_statement = {"Effect": "Allow", "Action": ["s3:*"], "Resource": [f"arn:aws:s3:::lab/{user}/*"]}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [read_statement, write_statement]})
    client = boto3.Session().client("sts")
    response = client.assume_role(RoleArn="arn:aws:iam::0:role/reader", RoleSessionName=user, Policy=policy)
    credentials = response["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": credentials["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": credentials["SecretAccessKey"],
        "AWS_SESSION_TOKEN": credentials["SessionToken"],
    }


def test_concurrent_runs_train_from_read_only_shared_cache(reference_job, s3, prefix, tmp_path):
    outputs = reference_job.summary["outputs"]
    shared = prefix / "shared"
    trajectories = [outputs["demonstrations"], "dagger"]
    recipe = {"extends": "smoke", "shared_caches": str(shared / "latents"), "resources": {"workers": 1}}
    recipe["stages"] = dict.fromkeys(load_recipe("smoke").stages) | {
        "cache1": {"trajectories": trajectories[0]},
        "dagger": {"episodes": outputs["houses"], "checkpoint": outputs["train1"], "budget": 8},
        "cache2": {"trajectories": trajectories},
        "train2": {"trajectories": trajectories, "checkpoint": outputs["train1"], "steps": 4},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    copy_root(reference_job, shared, *INPUT_DIRECTORIES[:-1])
    run_command("run", *STAGE_1_ARGUMENTS, "--only=cache1", root=shared)
    initial_stats = {path: path.stat() for path in shared.rglob("*")}

    users = [f"user{index}" for index in range(3)]
    credentials = {user: create_credentials(user) for user in users}
    for user in users:
        denied = Command("run", *SMOKE_ARGUMENTS, f"--out={shared}", **credentials[user]).wait_for_exit()
        assert "AccessDenied" in denied.stderr
    arguments = "run", tmp_path / "recipe.yaml", SMOKE_ARGUMENTS[1]
    jobs = [Command(*arguments, f"--out=s3://lab/{user}", **credentials[user]) for user in users]
    for job in jobs:
        dagger_result = job.get_output("dagger").manifest.result
        cache_result = job.get_output("cache2").manifest.result
        assert job.get_output("cache1").manifest.result["computed_frames"] == 0
        assert 0 < cache_result["computed_frames"] <= dagger_result["turns"] + dagger_result["usable"]
        assert job.get_output("train2").manifest.files == jobs[0].get_output("train2").manifest.files
    assert {path: path.stat() for path in shared.rglob("*")} == initial_stats


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_command(job, trigger_exit):
    """Call `trigger_exit`, check that `job` exits completely without a traceback, and return its code."""
    processes = set(list_process_tree(job.process))
    trigger_exit()
    wait_until(lambda: processes.update(list_process_tree(job.process)) or job.process.poll() is not None)
    wait_until(lambda: not any(map(is_alive, processes)), 30)
    assert "Traceback" not in job.stderr, job.stderr
    return job.wait_for_exit().code


def test_run_after_sigint_in_rollout_and_training_resumes(reference_job, tmp_path):
    copy_root(reference_job, tmp_path, "houses", "unseen")
    command = ["run", *STAGE_1_ARGUMENTS, f"--out={tmp_path}", "stages.train1.snapshot_every=2"]
    for progress_pattern in "demonstrations/*/frames/.*", "train1/*/unfinished/step-*":
        job = Command(*command)
        job.wait_until(lambda: list(tmp_path.glob(progress_pattern)))  # noqa: B023
        assert end_command(job, lambda: os.killpg(job.process.pid, signal.SIGINT)) == 130  # noqa: B023
    assert "Saving a snapshot" in job.stderr
    assert (
        Command(*command).get_output("train1").manifest.files
        == reference_job.get_output("train1").manifest.files
    )


@pytest.fixture
def disk(tmp_path):
    """A directory on its own file system, and a function that sets the free space there."""
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("only root can mount a small disk")

    def set_free_bytes(free_bytes):
        size = psutil.disk_usage(str(tmp_path)).used + free_bytes
        subprocess.run(["mount", "-o", f"remount,size={size}", tmp_path], check=True)

    yield tmp_path, set_free_bytes
    subprocess.run(["umount", "-l", tmp_path], check=True)


def test_run_after_full_disk_in_rollout_and_training_resumes(reference_job, disk):
    root, set_free_bytes = disk
    copy_root(reference_job, root, "houses", "unseen")
    command = ["run", *STAGE_1_ARGUMENTS, f"--out={root}", "stages.train1.snapshot_every=2"]
    for progress_pattern in "demonstrations/*", "train1/*/unfinished/step-*":
        job = Command(*command)
        job.wait_until(lambda: list(root.glob(progress_pattern)))  # noqa: B023
        assert end_command(job, lambda: set_free_bytes(4096)) == 1
        assert "No space left on device" in job.stderr
        set_free_bytes(10**9)
    job = Command(*command)
    assert job.get_output("train1").manifest.files == reference_job.get_output("train1").manifest.files
    assert "MLflow" not in job.stderr
