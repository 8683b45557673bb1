"""Single stages that run on existing inputs, and the outputs that the runner reuses or recomputes."""

import json
import math
import shutil

import psutil
import pytest

from infra.storage.sequences import SequenceStore
from infra.storage.tables import read_table
from model.agent import Agent
from model.card import CARD_FILE
from navigation.episodes import read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.cli import main
from pipelines.eval.job import EvalJob
from prospect.embodiment import Embodiment
from tests.pipelines.commands import read_result, run_in_process, run_prospect

LOCAL_OVERRIDES = ["simulator.backend=builtin", "resources.gpus=0"]


def run_locally(*arguments, output_root):
    return run_in_process(*arguments, *LOCAL_OVERRIDES, out=output_root)


@pytest.fixture
def root_copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "moved")


@pytest.mark.integration
def test_run_on_sigterm_with_busy_workers_exits_143_and_leaves_no_process(tmp_path):
    child_processes = []

    def terminate_once_busy(process, _):
        if not child_processes and any(tmp_path.glob("houses/*/scenes/houses/*.glb")):
            child_processes.extend(process.children(recursive=True))
            process.terminate()

    command = run_prospect("run", "demo", *LOCAL_OVERRIDES, f"--out={tmp_path}", watch=terminate_once_busy)
    assert (command.code, "The same command resumes" in command.stderr) == (143, True), command.stderr
    remaining_processes = psutil.wait_procs(child_processes, 20)[1]
    assert not [process for process in remaining_processes if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.integration
def test_eval_on_one_worker_equals_several_workers(smoke, root, tmp_path):
    command = ["eval", root / "train2", "--episodes", root / "houses", "max_steps=40"]
    single_worker_output = run_locally(
        *command, "resources.workers=1", "batch=1", "simulators=1", output_root=tmp_path / "one"
    )["eval"]
    multi_worker_output = run_locally(
        *command, "resources.workers=3", "resources.cpus=0.5", output_root=tmp_path / "several"
    )["eval"]
    table = read_table(single_worker_output / "results.parquet")
    assert single_worker_output.name == multi_worker_output.name
    assert table == read_table(multi_worker_output / "results.parquet")
    assert table["episode_id"].to_pylist() == [str(number) for number in range(1, 33)]
    assert read_result(single_worker_output)["ne"] == pytest.approx(table["ne"].to_numpy().mean())


@pytest.mark.usefixtures("in_process_workers")
def test_eval_takes_window_and_embodiment_from_checkpoint(smoke, tmp_path):
    checkpoint = shutil.copytree(smoke.get_output("train2"), tmp_path / "checkpoint")
    card = json.loads((checkpoint / CARD_FILE).read_text())
    card["model"] |= {"window": 2, "keyframes": 1}
    card["embodiment"] |= {
        "turn": 20,
        "step": 0.4,
        "camera": {"width": 40, "height": 40, "hfov": 50, "elevation": 0.6},
    }
    (checkpoint / CARD_FILE).write_text(json.dumps(card))
    episodes_path = smoke.get_output("unseen") / "episodes.json.gz"
    scenes = smoke.get_output("unseen") / "scenes"
    command = ["eval", checkpoint, "--episodes", episodes_path, "--scenes", scenes, "max_steps=24"]
    rows = read_table(run_locally(*command, output_root=tmp_path)["eval"] / "results.parquet").to_pylist()

    agent = Agent.load(checkpoint)
    assert agent.prompt_builder.config.window == 2
    with Simulator.start(SimulatorSettings(backend="builtin"), Embodiment(**card["embodiment"])) as simulator:
        for episode, row in zip(read_episodes(episodes_path), rows, strict=True):
            simulator.load(scenes / episode.scene)
            stream = agent.start(episode.instruction)
            poses = [episode.start]
            while len(poses) <= len(row["actions"]):
                (decision,) = agent.step([stream], simulator.render_frames(poses[-1:]))
                poses += simulator.apply_actions(poses[-1], decision.chunk)
            assert list(map(list, poses)) == row["poses"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["embodiment.camera.hfov=79"], "embodiment.camera.hfov is 79.0, not 90.0"),
        (["model.window=4"], "model.window is 4, not 8"),
        (["--recipe=smoke", "model.window=4"], "model.window is 4, not 8"),
    ],
)
def test_eval_override_that_contradicts_checkpoint_is_rejected(root, tmp_path, capsys, overrides, message):
    output_root = tmp_path / "out"
    command = ["eval", f"{root}/train2", f"--episodes={root}/unseen", f"--out={output_root}"]
    assert main([*command, *overrides]) == 2
    assert message in capsys.readouterr().err
    assert not output_root.exists()


@pytest.mark.integration
def test_dagger_ends_at_budget_on_any_worker_count(root, tmp_path, monkeypatch):
    command = [
        "dagger",
        "--checkpoint",
        root / "train1",
        "--episodes",
        root / "houses",
        "budget=25",
        "max_steps=48",
    ]
    single_worker_output = run_locally(*command, "resources.workers=1", output_root=tmp_path / "1")["dagger"]
    monkeypatch.setattr("pipelines.core.sharding.SHARD_ITEMS", 3)  # So that the budget spans shards.
    multi_worker_output = run_locally(*command, "resources.workers=2", output_root=tmp_path / "2")["dagger"]
    table = read_table(single_worker_output / "trajectories.parquet")
    window_counts = [math.ceil(turns / 8) for turns in table["turns"].to_pylist()]
    assert table == read_table(multi_worker_output / "trajectories.parquet")
    assert sum(window_counts[:-1]) < 25 <= sum(window_counts)
    assert table["executed"] != table["expert"]


@pytest.mark.usefixtures("in_process_workers")
def test_cache_for_repeated_demonstrations_reuses_existing_latents(smoke, root, tmp_path):
    command = ["dagger", "--recipe=smoke", "--episodes", root / "houses"]
    demonstrations = run_locally(*command, output_root=tmp_path)["demonstrations"]
    outputs = run_locally(
        "cache",
        "--recipe=smoke",
        "--trajectories",
        demonstrations,
        "--cache",
        root / "latents",
        output_root=tmp_path,
    )
    assert read_result(demonstrations)["turns"] == read_result(smoke.get_output("demonstrations"))["turns"]
    assert read_result(outputs["cache"])["computed_frames"] == 0


@pytest.mark.usefixtures("in_process_workers")
def test_run_with_changed_setting_reruns_only_dependent_stages(smoke, root_copy):
    outputs = run_locally("run", "smoke", "stages.blind.max_steps=8", output_root=root_copy)
    rerun_stages = [
        name
        for name, output_directory in outputs.items()
        if output_directory.name != smoke.get_output(name).name
    ]
    assert rerun_stages == ["blind", "report"]
    assert (root_copy / "blind" / smoke.get_output("blind").name / "results.parquet").exists()


@pytest.mark.usefixtures("in_process_workers")
def test_run_with_deleted_latents_recomputes_only_those(root_copy):
    (cache_directory,) = (root_copy / "latents").iterdir()
    original_index = SequenceStore(cache_directory).index
    min(cache_directory.glob("*.parquet")).unlink()
    partial_index = SequenceStore(cache_directory).index
    run_locally("run", "smoke", output_root=root_copy)
    final_index = SequenceStore(cache_directory).index
    assert final_index.keys() == original_index.keys() > partial_index.keys()
    listings = (
        next(cache_directory.glob(f"{shard.stem}*.json")) for shard in cache_directory.glob("*.parquet")
    )
    assert sum(len(json.loads(listing.read_text())) for listing in listings) == len(final_index)


@pytest.mark.usefixtures("in_process_workers")
def test_run_only_keeps_other_stages_in_summary(root_copy):
    outputs = run_locally("run", "smoke", "--only=train1", output_root=root_copy)
    assert outputs == run_locally("run", "smoke", output_root=root_copy)


@pytest.mark.usefixtures("in_process_workers")
def test_run_only_without_earlier_stage_is_rejected(root_copy, capsys):
    command = ["run", "smoke", *LOCAL_OVERRIDES, "stages.train2.steps=3", "--only=stage2"]
    assert main([*command, f"--out={root_copy}"]) == 2
    assert "needs the stage 'train2', which has not run" in capsys.readouterr().err


@pytest.mark.usefixtures("in_process_workers")
def test_run_after_source_edit_keeps_or_redoes_output_as_chosen(smoke, root_copy, capsys, monkeypatch):
    # An additional source file changes the digest, as an edit would.
    monkeypatch.setattr(EvalJob, "SOURCES", (*EvalJob.SOURCES, "pipelines/orchestration/runner.py"))
    command = ["run", "smoke", "--only=stage1"]
    old_name = smoke.get_output("stage1").name
    assert main([*command, *LOCAL_OVERRIDES, f"--out={root_copy}"]) == 2
    assert "--stale keep" in capsys.readouterr().err
    assert run_locally(*command, "--stale=keep", output_root=root_copy)["stage1"].name == old_name
    new_output = run_locally(*command, "--stale=redo", output_root=root_copy)["stage1"]
    assert sorted(path.name for path in new_output.parent.iterdir()) == sorted([old_name, new_output.name])
    assert run_locally(*command, output_root=root_copy)["stage1"] == new_output
