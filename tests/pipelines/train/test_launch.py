"""`prospect train` under Ray Train, on the smoke run's data. `test_trainer.py` covers the arithmetic."""

import json

import psutil
import pytest
from mlflow import MlflowClient

from benchmarks.ranks import run_on_ranks
from model.card import Card
from model.loading.checkpoint import Checkpoint
from pipelines.cli import main
from pipelines.config.stages.train import Train
from pipelines.core.curves import read_curves
from pipelines.train.optimizer_state import locate_optimizer_state
from pipelines.train.snapshots import list_complete_snapshots
from pipelines.train.spec import TrainingSpec
from prospect.settings import derive_seed
from tests.cluster.services import find_processes_by_title, list_process_tree
from tests.pipelines.commands import assert_same_weights, read_weights, run_in_process, run_prospect
from tests.pipelines.train.synthetic_spec import build_trainer, train_and_export
from tests.pipelines.train.test_trainer import SETTINGS

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def spec(smoke, root, tmp_path_factory):
    """The spec that the command from `build_arguments` resolves to."""
    start = smoke.get_output("train1")
    card = Card.read(start)
    trajectories = [smoke.get_output("demonstrations"), smoke.get_output("dagger")]
    stage = Train(kind="train", trajectories=list(map(str, trajectories)), **SETTINGS)
    return TrainingSpec(
        stage=stage,
        card=card,
        seed=derive_seed(0, "train"),
        steps=stage.steps,
        trajectories=trajectories,
        questions=[],
        latents=root / "latents" / card.teachers,
        start=start,
        output_directory=tmp_path_factory.mktemp("reference"),
    )


def build_arguments(spec, *overrides):
    sources = [f"--trajectories={directory}" for directory in spec.trajectories]
    inputs = [f"--checkpoint={spec.start}", f"--cache={spec.latents.parent}"]
    settings = [f"{key}={value}" for key, value in SETTINGS.items()]
    return ["train", *sources, *inputs, *settings, "resources.gpus=0", *overrides]


def export_reference(spec):
    train_and_export(build_trainer(spec, zero=1), spec.output_directory / "export")


def assert_no_driver_channel():
    """A leaked actor would cost one process for each restart and for each stage of a sweep."""
    _, alive = psutil.wait_procs(find_processes_by_title("ray::DriverChannel", psutil.Process()), 30)
    assert not alive


def test_train_after_sigkill_resumes_at_other_world_size(spec, root, tmp_path):
    def kill_after_snapshot(process, _):
        if any(map(list_complete_snapshots, tmp_path.glob("train/*/unfinished"))):
            for member in list_process_tree(process):
                member.kill()

    validation = {"every": 1, "episodes": str(root / "unseen"), "max_episodes": 2, "max_steps": 4}
    settings = f"validation={json.dumps(validation)}", "simulator.backend=builtin", "log_every=1"
    arguments = build_arguments(
        spec, *settings, f"--out={tmp_path}", "resources.workers=2", "snapshot_every=1"
    )
    assert run_prospect(*arguments, watch=kill_after_snapshot).code < 0
    outputs = run_in_process(*build_arguments(spec, *settings, "resources.workers=1"), out=tmp_path)
    assert_no_driver_channel()

    run_on_ranks(1, export_reference, spec)
    assert_same_weights(read_weights(outputs["train"]), read_weights(spec.output_directory / "export"))
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    (run,) = client.search_runs(["1"], "attributes.run_name = 'train'")
    curves = read_curves(outputs["train"])
    for name in "loss", "gradient_norm", "validation/spl":
        assert [step for step, _ in curves[name]] == list(range(1, spec.steps + 1))
        logged_points = {
            (point.step, point.value) for point in client.get_metric_history(run.info.run_id, name)
        }
        assert curves[name][-1] in logged_points
    # An attempt has no estimate at its first step, so a second gap shows that training resumed.
    assert len(curves["seconds_remaining"]) == spec.steps - 2
    assert Checkpoint.open(outputs["train"] / "best").load_policy()
    assert locate_optimizer_state(outputs["train"]).step == spec.steps


def test_train_with_non_finite_loss_fails_without_output(spec, tmp_path, capsys):
    assert main(build_arguments(spec, f"--out={tmp_path}", "learning_rate=1e30", "resources.workers=2")) == 1
    assert "Lower `learning_rate`" in capsys.readouterr().err
    assert not list(tmp_path.glob("train/*/manifest.json"))
    assert_no_driver_channel()


def test_train_out_of_memory_fails_without_restart(spec, tmp_path, capsys):
    assert main(build_arguments(spec, f"--out={tmp_path}", f"lora.rank={2**50}", "resources.workers=1")) == 1
    stderr = " ".join(capsys.readouterr().err.split())
    assert "out of host memory" in stderr
    assert "A worker failed" not in stderr


def test_train_with_error_in_loss_fails_without_restart(spec, tmp_path, capsys):
    loss = "losses.broken={weight: 1, plugin: 'operator:getitem'}"  # It raises TypeError on these arguments.
    assert main(build_arguments(spec, f"--out={tmp_path}", loss, "resources.workers=1")) == 1
    stderr = " ".join(capsys.readouterr().err.split())
    assert "Training raised TypeError" in stderr
    assert "A worker failed" not in stderr
