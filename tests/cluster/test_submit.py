"""`prospect submit` on two nodes that share nothing but S3."""

import json

import pytest
from ray.job_submission import JobSubmissionClient

from infra.storage.paths import resolve_path
from infra.storage.trees import list_tree
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.core.source import get_code_version
from pipelines.orchestration.status import get_status
from tests.cluster.jobs import SMOKE_ARGUMENTS, get_tracked_runs

pytestmark = pytest.mark.integration

ROOT = "s3://lab/smoke"


@pytest.fixture(scope="module")
def smoke_job(submit):
    return submit(*SMOKE_ARGUMENTS, f"--out={ROOT}").wait_for_exit()


def test_submit_smoke_uses_both_nodes_and_returns_summary(smoke_job, cluster):
    summary = smoke_job.summary
    assert summary.pop("job") in smoke_job.stderr
    assert summary == json.loads((resolve_path(ROOT) / "summary.json").read_bytes())
    assert list(summary["seconds"]) == list(load_recipe("smoke").stages)
    assert summary["checkpoint"].startswith(f"{ROOT}/train2/")
    assert "final loss" in smoke_job.stderr
    for node in "head", "worker":
        assert list((cluster.directory / node / "scratch").glob("*/*.glb"))
    assert not [path for path in resolve_path(ROOT).rglob("*") if "unfinished" in str(path)]


def test_submit_records_provenance_in_manifest_and_mlflow(smoke_job, mlflow):
    manifest = smoke_job.get_output("stage2").manifest
    _, runs = get_tracked_runs(mlflow.uri, ROOT)
    run = runs["stage2"]
    assert load_recipe(SMOKE_ARGUMENTS[0], SMOKE_ARGUMENTS[1:]) == load_recipe("smoke").model_validate(
        manifest.recipe
    )
    assert manifest.code == get_code_version() == json.loads(run.data.tags["code"])
    assert manifest.parent == smoke_job.summary["checkpoint"] == run.data.tags["parent"]
    assert manifest.made_from["episodes"] == run.data.params["episodes"]


def test_submit_writes_no_secret(smoke_job, s3, cluster, mlflow):
    client = JobSubmissionClient(cluster.url, headers={"Authorization": f"Bearer {cluster.token}"})
    jobs = [job for job in client.list_jobs() if job.submission_id]
    texts = [smoke_job.stderr, str(jobs), *(client.get_job_logs(job.submission_id) for job in jobs)]
    contents = [text.encode() for text in texts]
    contents += [path.read_bytes() for path in resolve_path(ROOT).rglob("*.json")]
    contents.append(mlflow.log_path.with_name("mlflow.db").read_bytes())
    for secret in s3.secret, cluster.token:
        assert not any(secret.encode() in content for content in contents)


@pytest.mark.parametrize(
    "argument",
    [
        "--env=AWS_SECRET_ACCESS_KEY=hunter2",
        "--env=MLFLOW_TRACKING_URI=https://me:hunter2@127.0.0.1",
        "cache=s3://key:hunter2/x@lab/latents",
    ],
)
def test_submit_with_secret_argument_rejects_without_printing_it(submit, prefix, argument):
    job = submit("smoke", argument, f"--out={prefix}").wait_for_exit()
    assert job.code == 2, job.stderr
    assert "hunter2" not in job.stderr


def test_submit_with_wrong_token_names_variable(submit, prefix):
    job = submit("smoke", f"--out={prefix}", RAY_AUTH_TOKEN="0" * 64).wait_for_exit()
    assert job.code == 2, job.stderr
    assert "Set RAY_AUTH_TOKEN" in job.stderr


def test_submit_with_infeasible_resources_exits_before_any_stage(submit, prefix):
    job = submit(
        *SMOKE_ARGUMENTS, "stages.train2.resources={workers: 1, cpus: 2}", f"--out={prefix}"
    ).wait_for_exit()
    assert job.code == 2
    assert "in stage train2: 1 workers with 2 CPUs and 0 GPUs each do not fit" in job.stderr
    assert list(list_tree(prefix)) == ["status.json"]
    assert get_status(prefix)["state"] == "failed"


def test_submit_with_non_url_address_is_rejected(capsys):
    assert main(["submit", "smoke", "--out=runs", "--address=127.0.0.1:6379"]) == 2
    assert "URL of Ray's dashboard" in capsys.readouterr().err
