"""An option that could not take effect is rejected."""

from types import SimpleNamespace

import pytest

from pipelines.cli import main

SUBMIT = ["submit", "smoke", "--address=http://127.0.0.1:8265", "--detach"]


class InMemoryJobs:
    """A fake `RayJobClient`. A submitted job never ends."""

    job = None

    def find_running_job(self, _root):
        return self.job

    def submit_job(self, _command, _code, _variables, metadata):
        self.job = SimpleNamespace(submission_id="job-1", metadata=metadata)
        return self.job.submission_id


@pytest.fixture
def jobs(monkeypatch):
    in_memory_jobs = InMemoryJobs()
    monkeypatch.setattr(
        "pipelines.orchestration.submission.RayJobClient.from_address", lambda _: in_memory_jobs
    )
    return in_memory_jobs


def test_submit_rejects_seeds_without_sweep(jobs, tmp_path, capsys):
    assert main([*SUBMIT, f"--out={tmp_path}", "--seeds=3"]) == 2
    assert "--seeds applies to a sweep" in capsys.readouterr().err
    assert jobs.job is None


@pytest.mark.usefixtures("jobs")
def test_submit_rejects_other_variables_than_running_job(tmp_path, capsys):
    for _ in range(2):
        assert main([*SUBMIT, f"--out={tmp_path}", "--env=NCCL_DEBUG=WARN"]) == 0
    assert main([*SUBMIT, f"--out={tmp_path}", "--env=NCCL_DEBUG=INFO"]) == 2
    assert "is running other settings" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--language=hi-IN", "--gt=other_gt.json.gz"])
def test_episode_file_option_is_rejected_for_generated_episodes(tmp_path, capsys, option):
    assert main(["dagger", f"--episodes={tmp_path}", option, f"--out={tmp_path}/out"]) == 2
    assert "apply to an episode file" in capsys.readouterr().err
