"""`prospect gc` frees superseded outputs, and nothing else."""

import json
import os
import shutil

import pytest

from infra.storage.locking import lock_output_directory
from pipelines.cli import main
from pipelines.core import deletion
from pipelines.core.reuse import find_output_problems
from pipelines.orchestration.collection import collect_garbage
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.run_summary import update_summary
from pipelines.orchestration.runner import PipelineRunner
from prospect.errors import InputError, ProspectError
from tests.pipelines.commands import run_in_process
from tests.pipelines.orchestration.text_stages import (
    build_chain,
    build_context,
    convert_to_0_5_0,
    raise_in_stage,
    run_json_command,
    run_stages,
    run_text_command,
    use_no_services,
)


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def run_gc(root):
    """Return the freed directories as text, and the reasons by kept directory."""
    result = collect_garbage(root, is_dry_run=False)
    freed = {output["directory"] for output in result["freed"]}
    assert not any(map(os.path.exists, freed))
    return freed, {output["directory"]: output["reason"] for output in result["kept"]}


def get_paths(outputs):
    return set(map(str, outputs.values()))


def date_manifests(*runs):
    """Give each of `runs` a later modification time than the one before."""
    for index, outputs in enumerate(runs):
        for directory in outputs.values():
            os.utime(directory / "manifest.json", (1000 + index, 1000 + index))


def test_gc_frees_superseded_outputs_after_dry_run_that_writes_nothing(tmp_path, capsys):
    old = run_stages(tmp_path, build_chain(1))
    current = run_stages(tmp_path, build_chain(2))
    (tmp_path / "first/notes.txt").write_text("a user's file")
    files = read_files(tmp_path)
    dry_run = run_json_command(capsys, "gc", tmp_path, "--dry-run")
    assert "would free  first/" in run_text_command(capsys, "gc", tmp_path, "--dry-run")
    assert read_files(tmp_path) == files
    assert run_json_command(capsys, "gc", tmp_path) == dry_run | {"dry_run": False}
    remaining = {
        path: content for path, content in files.items() if set(old.values()).isdisjoint(path.parents)
    }
    assert read_files(tmp_path) == remaining
    assert dry_run["freed_bytes"] == sum(map(len, files.values())) - sum(map(len, remaining.values()))
    assert run_stages(tmp_path, build_chain(2), on_write=pytest.fail) == current


@pytest.mark.parametrize("is_legacy", [False, True])
def test_gc_keeps_lineage_of_out_of_date_output(tmp_path, is_legacy):
    oldest = run_stages(tmp_path, build_chain(1))
    old = run_stages(tmp_path, build_chain(2))
    current = run_stages(tmp_path, build_chain(3), only="first")
    if is_legacy:
        convert_to_0_5_0(tmp_path)
        date_manifests(oldest, old, current)
    freed, reasons = run_gc(tmp_path)
    assert freed == get_paths(oldest)
    assert reasons[str(old["first"])] == f"second/{old['second'].name} depends on it"


@pytest.mark.parametrize("suffix", ["", "/best"])
@pytest.mark.parametrize("names_stage", [False, True])
@pytest.mark.parametrize("dependent_root", ["root", "other"])
def test_gc_keeps_input_that_is_named_by_path(tmp_path, suffix, names_stage, dependent_root):
    root = tmp_path / "root"
    old = run_stages(root, build_chain(1))
    checkpoint = old["second"].parent if names_stage else old["second"]
    dependent = run_stages(tmp_path / dependent_root, {"train": (1, f"{checkpoint}{suffix}")})["train"]
    run_stages(root, build_chain(2))
    assert run_gc(root)[0] == set()
    shutil.rmtree(dependent)
    assert run_gc(root)[0] == get_paths(old)


def test_gc_of_copied_root_ignores_dependents_of_original(tmp_path):
    old = run_stages(tmp_path / "root", build_chain(1))
    run_stages(tmp_path / "other", {"train": (1, old["second"])})
    run_stages(tmp_path / "root", build_chain(2))
    assert len(run_gc(shutil.copytree(tmp_path / "root", tmp_path / "copy"))[0]) == 2


def test_gc_keeps_single_stage_output_of_other_inputs(tmp_path):
    inputs = run_stages(tmp_path, build_chain())
    of_first = run_stages(tmp_path, {"train": (1, inputs["first"])})
    of_second = run_stages(tmp_path, {"train": (1, inputs["second"])})
    run_stages(tmp_path, {"train": (2, inputs["second"])})
    freed, reasons = run_gc(tmp_path)
    assert freed == get_paths(of_second)
    assert "other inputs" in reasons[str(of_first["train"])]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_gc_keeps_resumable_attempt_and_its_inputs(tmp_path, is_legacy):
    with pytest.raises(KeyboardInterrupt):
        run_stages(tmp_path, build_chain(1), on_write=raise_in_stage("second", KeyboardInterrupt()))
    run_stages(tmp_path, build_chain(2))
    if is_legacy:
        convert_to_0_5_0(tmp_path)
    files = read_files(tmp_path)
    assert run_gc(tmp_path)[0] == set()
    assert read_files(tmp_path) == files


def test_gc_keeps_sweep_variants_including_failed_one(tmp_path):
    with use_no_services(), RunEnvironment(tmp_path) as environment:
        for label, steps in ("a", 1), ("b", 2):
            context = build_context(tmp_path, build_chain(steps))
            runner = PipelineRunner(context, label)
            environment.status.add_stages(runner.list_stage_keys())
            if label == "a":
                runner.run_stages(environment)
                continue
            context.jobs["second"].get_fingerprint_inputs = lambda: 1 / 0
            with pytest.raises(ZeroDivisionError):
                runner.run_stages(environment)
    old = run_stages(tmp_path, build_chain(3))
    run_stages(tmp_path, build_chain(4))
    assert run_gc(tmp_path)[0] == get_paths(old)


@pytest.mark.parametrize("doubt", ["sweep", "newer", "unlisted", "corrupt successor"])
def test_gc_keeps_legacy_output_that_may_not_be_superseded(tmp_path, doubt):
    other = run_stages(tmp_path, build_chain(1))
    current = run_stages(tmp_path, build_chain(2))
    convert_to_0_5_0(tmp_path)
    date_manifests(*([current, other] if doubt == "newer" else [other, current]))
    if doubt == "sweep":
        (tmp_path / "sweep.md").touch()
    elif doubt == "unlisted":  # Release 0.3.1 listed only the last command's stages.
        (tmp_path / "summary.json").unlink()
        update_summary(tmp_path, {"checkpoint": None, "seconds": {}, "evals": {}, "outputs": {}}, [])
    elif doubt == "corrupt successor":
        (current["second"] / "policy.safetensors").unlink()
    assert run_gc(tmp_path)[0] == set()


@pytest.mark.parametrize("change", ["file", "link", "link inside", "moved", "manifest", "renamed"])
def test_gc_keeps_output_that_user_changed(tmp_path, change):
    root = tmp_path / "root"
    directory = run_stages(root, build_chain(1))["second"]
    run_stages(root, build_chain(2))
    if change == "file":
        (directory / "best/README.md").touch()
    elif change == "link":
        (root / "favourite").symlink_to(directory / "best")
    elif change == "link inside":
        (directory / "data").symlink_to(tmp_path)
    elif change == "moved":
        directory.symlink_to(directory.rename(tmp_path / "elsewhere"))
    elif change == "manifest":
        (directory / "manifest.json").write_text("{")
    else:
        directory = directory.rename(directory.with_name("a" * 12))
    freed, _ = run_gc(root)
    assert (directory / "policy.safetensors").is_file()
    assert freed == set()


def test_gc_with_running_command_or_corrupt_summary_deletes_nothing(tmp_path):
    run_stages(tmp_path, build_chain(1))
    run_stages(tmp_path, build_chain(2))
    with lock_output_directory(tmp_path):
        assert main(["gc", str(tmp_path)]) == 2
        assert collect_garbage(tmp_path, is_dry_run=True)["freed"] == []
    (tmp_path / "summary.json").write_text("{")
    assert main(["gc", str(tmp_path)]) == 2
    assert len(list(tmp_path.glob("*/*/manifest.json"))) == 4


@pytest.mark.parametrize("deleted_count", range(7))
@pytest.mark.parametrize("next_command", ["gc", "run"])
def test_interrupted_gc_leaves_no_corrupt_output(tmp_path, monkeypatch, deleted_count, next_command):
    old = run_stages(tmp_path, build_chain(1))
    old_weights = (old["second"] / "policy.safetensors").read_bytes()
    run_stages(tmp_path, build_chain(2))
    deleted_paths = []

    def delete_until_failure(directory, names, **_):
        for path in filter(os.path.exists, (directory / name for name in names)):
            if len(deleted_paths) == deleted_count:
                raise ProspectError("Storage failed.")
            path.unlink()
            deleted_paths.append(path)

    with monkeypatch.context() as patch:
        patch.setattr(deletion, "delete_files", delete_until_failure)
        assert main(["gc", str(tmp_path)]) == 1
    assert find_output_problems(build_context(tmp_path, build_chain(1))) == []
    if next_command == "gc":
        run_gc(tmp_path)
        assert not any(directory.exists() for directory in old.values())
    else:
        assert run_stages(tmp_path, build_chain(1)) == old
        run_gc(tmp_path)
        assert (old["second"] / "policy.safetensors").read_bytes() == old_weights
    assert not (tmp_path / deletion.JOURNAL_FILE).exists()


def test_journal_that_names_file_outside_output_is_rejected(tmp_path):
    run_stages(tmp_path, build_chain())
    (tmp_path / deletion.JOURNAL_FILE).write_text(json.dumps({f"first/{'a' * 12}": ["../../summary.json"]}))
    with pytest.raises(InputError, match="outside an output"):
        run_gc(tmp_path)


@pytest.mark.integration
@pytest.mark.usefixtures("in_process_workers")
def test_gc_of_smoke_root_frees_replaced_evaluation_and_report(root, tmp_path):
    root_copy = shutil.copytree(root, tmp_path / "root")
    command = (
        "run",
        "smoke",
        "simulator.backend=builtin",
        "stages.blind.max_steps=4",
        "stages.report.videos=0",
    )
    current = run_in_process(*command, out=root_copy)
    freed, _ = run_gc(root_copy)
    assert sorted(path.split("/")[-2] for path in freed) == ["blind", "report"]
    inputs = json.loads((current["blind"] / "manifest.json").read_text())["inputs"]
    assert inputs == [f"{stage}/{current[stage].name}" for stage in ("train2", "unseen")]
    assert run_in_process(*command, out=root_copy) == current
