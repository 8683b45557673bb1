"""A finished output is never modified, and `plan` refuses what `run` refuses."""

import json
import os
import shutil
import stat

import pytest

from pipelines.cli import main
from pipelines.core.context import RunContext
from pipelines.core.outputs import locate_output
from pipelines.dagger.job import DaggerJob
from pipelines.train.job import TrainJob
from tests.pipelines.commands import run_in_process

SMOKE = ["smoke", "simulator.backend=builtin"]


@pytest.fixture
def root_copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "root")


def read_files(directory):
    """The content and modification time of every file under `directory`."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def read_summary(root_directory):
    return json.loads((root_directory / "summary.json").read_text())


def get_output_names(root_directory):
    return {stage: path.split("/")[-1] for stage, path in read_summary(root_directory)["outputs"].items()}


def append_newline(path):
    path.write_bytes(path.read_bytes() + b"\n")


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


def quarantine_as_in_0_3_1(path):
    path.rename(f"{path}.damaged")


def get_run_error(capsys, root_directory, *arguments):
    capsys.readouterr()
    assert main(["run", *SMOKE, *arguments, f"--out={root_directory}"]) != 0
    return capsys.readouterr().err.partition("error: ")[2].strip()


def get_plan_problems(capsys, root_directory, *arguments):
    capsys.readouterr()
    exit_code = main(["plan", *SMOKE, *arguments, f"--out={root_directory}", "--json"])
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert exit_code == (2 if problems else 0)
    return problems


@pytest.mark.parametrize(
    ("pattern", "corrupt_file"),
    [
        ("train2/*/prospect.json", append_newline),
        ("train2/*/predictors.safetensors", delete_file),
        ("train2/*/prospect.json", quarantine_as_in_0_3_1),
        ("train2/*/manifest.json", delete_file),
        ("train2/*/manifest.json", truncate_file),
        ("dagger/*/frames/*.parquet", delete_file),
        ("unseen/*/scenes/houses/*.glb", delete_file),
        ("stage2/*/results.parquet", truncate_file),
    ],
)
@pytest.mark.integration
def test_run_with_corrupt_output_names_file_and_modifies_nothing(root_copy, capsys, pattern, corrupt_file):
    stage_name = pattern.partition("/")[0]
    path = min(root_copy.glob(pattern))
    corrupt_file(path)
    expected_files = read_files(root_copy / stage_name)
    first_error = get_run_error(capsys, root_copy)
    assert str(path) in first_error
    assert get_run_error(capsys, root_copy, "--stale=redo") == first_error
    assert read_files(root_copy / stage_name) == expected_files
    assert f"--remake {stage_name}" in first_error
    assert get_plan_problems(capsys, root_copy) == [first_error]
    assert get_plan_problems(capsys, root_copy, f"--remake={stage_name}") == []


@pytest.mark.integration
def test_remake_trains_in_new_directory_that_later_commands_use(root_copy):
    original = locate_output(str(root_copy / "train2"))
    (original / "predictors.safetensors").unlink()
    expected_files = read_files(original)
    remade = run_in_process("run", *SMOKE, "--only=train2", "--remake=train2", out=root_copy)["train2"]
    assert remade.name == f"{original.name}.2"
    assert read_files(original) == expected_files
    assert (remade / "predictors.safetensors").is_file()
    assert locate_output(str(root_copy / "train2")) == remade
    for options in [], ["--remake=train2"]:
        assert run_in_process("run", *SMOKE, "--only=train2", *options, out=root_copy)["train2"] == remade


@pytest.mark.integration
def test_corrupt_frames_found_by_later_stage_are_not_renamed_and_can_be_remade(root_copy, capsys):
    original = locate_output(str(root_copy / "demonstrations"))
    path = min(original.glob("frames/*.parquet"))
    truncate_file(path)
    expected_files = read_files(original)
    shutil.rmtree(root_copy / "latents")
    error = get_run_error(capsys, root_copy, "--only=cache1")
    assert f"{path} is corrupt" in error
    assert read_files(original) == expected_files
    assert "--remake demonstrations" in error
    remade = run_in_process("run", *SMOKE, "--only=demonstrations", "--remake=demonstrations", out=root_copy)
    assert remade["demonstrations"].name == f"{original.name}.2"
    assert read_files(original) == expected_files


@pytest.mark.integration
def test_refilling_teacher_cache_keeps_its_stage_manifest(root_copy):
    expected_files = read_files(root_copy / "cache1")
    shutil.rmtree(root_copy / "latents")
    run_in_process("run", *SMOKE, "--only=cache1", out=root_copy)
    assert list(root_copy.glob("latents/*/*.parquet"))
    assert read_files(root_copy / "cache1") == expected_files


def test_remake_of_stage_that_is_not_run_is_rejected(root_copy, capsys):
    assert "Did you mean 'train2'?" in get_run_error(capsys, root_copy, "--remake=trian2")
    assert "runs no stage 'train2'" in get_run_error(capsys, root_copy, "--remake=train2", "--only=train1")


def test_manifests_list_every_file_that_stages_write(root):
    for manifest_path in root.glob("*/*/manifest.json"):
        manifest = json.loads(manifest_path.read_text())
        directory = manifest_path.parent
        actual_paths = {str(path.relative_to(directory)) for path in read_files(directory)}
        listed_paths = {*manifest["files"], *manifest["nested_files"], *manifest["other_files"]}
        assert actual_paths == {"manifest.json", *listed_paths}


@pytest.mark.integration
def test_extra_files_change_no_fingerprint(root, root_copy):
    for directory in [path.parent for path in root_copy.glob("*/*/manifest.json")]:
        for name in "README.md", ".DS_Store", "._trajectories.parquet", "notes.parquet", "old.json.damaged":
            (directory / name).write_text("added by a user")
    run_in_process("run", *SMOKE, out=root_copy)
    assert get_output_names(root_copy) == get_output_names(root)


@pytest.mark.integration
def test_output_whose_fingerprint_covered_extra_files_is_reused(root, tmp_path, monkeypatch):
    checkpoint = shutil.copytree(locate_output(str(root / "train2")), tmp_path / "checkpoint")
    (checkpoint / "manifest.json").unlink()
    (checkpoint / "README.md").write_text("A model card")
    command = ["eval", checkpoint, f"--episodes={root}/unseen", "max_steps=4", "--recipe", *SMOKE]
    with monkeypatch.context() as patch:  # As release 0.3.1 computed it.
        patch.setattr(RunContext, "hashes_extra_files", property(lambda _: True, lambda *_: None))
        expected_outputs = run_in_process(*command, out=tmp_path / "out")
    expected_files = read_files(tmp_path / "out/eval")
    assert run_in_process(*command, out=tmp_path / "out") == expected_outputs
    assert read_files(tmp_path / "out/eval") == expected_files


@pytest.mark.integration
def test_only_with_corrupt_output_fails_if_stage_needs_it(root_copy, capsys):
    path = min(root_copy.glob("stage1/*/evaluation.json"))
    append_newline(path)
    run_in_process("run", *SMOKE, "--only=stage2", out=root_copy)
    assert read_summary(root_copy)["out_of_date"] == ["stage1", "report"]
    error = get_run_error(capsys, root_copy, "--only=report")
    assert f"{path} is corrupt" in error
    assert get_plan_problems(capsys, root_copy, "--only=report") == [error]


@pytest.mark.integration
def test_plan_reports_changed_source_as_run_does(root_copy, capsys, monkeypatch):
    assert get_plan_problems(capsys, root_copy) == []
    monkeypatch.setattr(TrainJob, "SOURCES", (*TrainJob.SOURCES, "pipelines/orchestration/runner.py"))
    expected_files = read_files(root_copy)
    problems = get_plan_problems(capsys, root_copy)
    assert read_files(root_copy) == expected_files
    assert problems == [get_run_error(capsys, root_copy)]
    assert "The source code has changed" in problems[0]
    for choice in "keep", "redo":
        assert get_plan_problems(capsys, root_copy, f"--stale={choice}") == []
    assert get_plan_problems(capsys, root_copy, "--only=demonstrations") == []


@pytest.mark.integration
def test_summary_keeps_other_stages_after_eval(root, root_copy, capsys):
    command = ["eval", root_copy / "train2", f"--episodes={root_copy}/unseen", "max_steps=4"]
    run_in_process(*command, "--recipe", *SMOKE, out=root_copy)
    summary = read_summary(root_copy)
    assert list(summary["evals"]) == [*read_summary(root)["evals"], "eval"]
    assert summary["checkpoint"] == str(locate_output(str(root_copy / "train2")))
    assert summary["out_of_date"] == []
    assert main(["report", str(root_copy), "--name=stage1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ne"] == summary["evals"]["stage1"]["ne"]

    run_in_process("run", *SMOKE, "--only=houses", "stages.train2.steps=3", out=root_copy)
    assert "eval" in read_summary(root_copy)["out_of_date"]


@pytest.mark.integration
def test_summary_marks_stages_that_only_leaves_out_of_date(root, root_copy, monkeypatch):
    run_in_process("run", *SMOKE, "--only=houses", "stages.train2.steps=3", out=root_copy)
    summary = read_summary(root_copy)
    assert summary["evals"] == read_summary(root)["evals"]
    assert summary["out_of_date"] == ["train2", "stage2", "shuffled", "blind", "report"]

    with monkeypatch.context() as patch:
        patch.setattr(DaggerJob, "SOURCES", (*DaggerJob.SOURCES, "pipelines/orchestration/runner.py"))
        run_in_process("run", *SMOKE, "--only=houses", out=root_copy)
    assert read_summary(root_copy)["out_of_date"][:3] == ["dagger", "cache2", "train2"]

    run_in_process("run", *SMOKE, out=root_copy)
    assert read_summary(root_copy)["out_of_date"] == []
    assert get_output_names(root_copy) == get_output_names(root)


def test_output_file_modes_follow_umask(root):
    umask = os.umask(0)
    os.umask(umask)
    actual_modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.rglob("*")}
    assert actual_modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}
