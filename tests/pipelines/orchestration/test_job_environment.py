"""`submit` never exposes a secret to the cluster."""

import pytest

from pipelines.cli import main
from pipelines.orchestration.job_environment import build_job_environment
from prospect.errors import InputError

TOKEN = "a1b2c3d4" * 4


@pytest.mark.parametrize(
    "assignment",
    [
        "DB_PASS=hunter2",
        "GITHUB_PAT=hunter2",
        "MYSQL_PWD=hunter2",
        "SIM_PIN=739",
        "LICENCE=hunter2",
        "HF_TOKEN_2=hunter2",
        "MLFLOW_TRACKING_PASSWORD=hunter2",
        "RAY_JOB_HEADERS=hunter2",
        "SLACK_HOOK=https://hooks.example/services/hunter2",
        "AWS_SHARED_CREDENTIALS_FILE=hunter2",
        "MLFLOW_TRACKING_URI=https://mlflow.example/?sig=hunter2",
        "MLFLOW_TRACKING_URI=Server=db;Password=hunter2",
        "HTTPS_PROXY=me:hunter2@proxy.example:3128",
        f"HF_LOGIN=hf_{TOKEN}",
        "postgres://me:hunter2@db.example/?ssl=require",
    ],
)
def test_submit_rejects_secret_before_connecting_and_does_not_repeat_it(
    tmp_path, capsys, monkeypatch, assignment
):
    monkeypatch.setattr(
        "pipelines.orchestration.submission.RayJobClient.from_address",
        lambda _: pytest.fail("It connected to the cluster."),
    )
    command = ["submit", "smoke", f"--out={tmp_path}", "--address=http://127.0.0.1:8265"]
    assert main([*command, f"--env={assignment}"]) == 2
    message = capsys.readouterr().err
    assert "--env NAME=VALUE" in message or f"{assignment.partition('=')[0]} may hold a secret" in message
    assert not [secret for secret in ("hunter2", "739", TOKEN) if secret in message]


@pytest.mark.parametrize(
    "assignment",
    [
        "AWS_MAX_ATTEMPTS=2",
        "AWS_SHARED_CREDENTIALS_FILE=/etc/aws/credentials",
        "NCCL_SOCKET_IFNAME=eth0",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:128",
        "TOKENIZERS_PARALLELISM=false",
        "PROSPECT_SCRATCH=/mnt/nvme0/prospect",
        "MLFLOW_TRACKING_URI=http://mlflow.example:5000",
        "MY_LOSS_DEBUG=1",
        "DATA_DIR=/mnt/data",
    ],
)
def test_configuration_is_accepted(assignment):
    name, _, expected_value = assignment.partition("=")
    assert build_job_environment([assignment], [])[name] == expected_value


def test_public_variable_is_accepted_unless_it_is_url_with_credentials():
    assert build_job_environment([], ["SORT_KEY=scene"])["SORT_KEY"] == "scene"
    with pytest.raises(InputError, match="URL with credentials"):
        build_job_environment([], ["DATABASE=postgres://me:hunter2@db.example"])


def test_forwarded_variable_with_secret_is_rejected(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://mlflow.example/?token=hunter2")
    with pytest.raises(InputError, match="MLFLOW_TRACKING_URI may hold a secret"):
        build_job_environment([], [])
