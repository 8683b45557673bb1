"""The `train` stage's validation, best checkpoint and resuming, through the commands and without Ray."""

import json
from unittest import mock

import pytest

from benchmarks.ranks import run_on_ranks
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.core.context import RunContext
from pipelines.core.curves import read_curves
from pipelines.orchestration.job_registry import JOBS
from prospect.errors import InputError
from tests.pipelines.commands import read_result, read_weights, run_in_process
from tests.pipelines.in_process import use_in_process_workers
from tests.pipelines.train.synthetic_spec import run_attempt

LOCAL_OVERRIDES = "simulator.backend=builtin", "resources.gpus=0", "resources.workers=1"


def resolve_stages(overrides, root):
    context = RunContext(load_recipe("smoke", overrides), root)
    for name, stage in context.recipe.stages.items():
        context.jobs[name] = JOBS[stage.kind].from_stage(context, name, stage)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        (["train1.validation.every=5"], "needs `trajectories`, `episodes` or both"),
        (["train1.validation={episodes: unseen, max_windows: 4}"], "max_windows` has no effect"),
        (["train1.validation={trajectories: demonstrations, max_steps: 4}"], "max_steps` has no effect"),
        (["train1.validation={trajectories: demonstrations, metric: sr}"], "does not compute"),
        (["train1.validation={trajectories: dagger}"], "does not come before it"),
        (["dagger.checkpoint=train1/best"], "not a `train` stage with `validation`"),
        (["dagger.checkpoint=trian1/best"], "Did you mean 'train1'"),
        (["train1.resume=true"], "`resume` needs `checkpoint`"),
        (["train2.resume=true", "train1.keep_optimizer=false"], "keep_optimizer=false"),
        (["train2.resume=true", "train2.lora.rank=2"], "lora is"),
        (["train2.resume=true", "train2.vision_learning_rate=0"], "vision_learning_rate is zero"),
        (
            [
                "train1.validation.trajectories=demonstrations",
                "train2={resume: true, checkpoint: train1/best}",
            ],
            "Only the last step",
        ),
    ],
)
def test_train_job_with_ineffective_setting_is_rejected(settings, expected_message, tmp_path):
    recipe_overrides = [*LOCAL_OVERRIDES, *(f"stages.{setting}" for setting in settings)]
    with pytest.raises(InputError, match=expected_message):
        resolve_stages(recipe_overrides, tmp_path)


def run_without_ray(*arguments, out):
    def launch_training(spec, *_):
        run_on_ranks(1, run_attempt, spec)

    with use_in_process_workers(), mock.patch("pipelines.train.launch.launch_training", launch_training):
        return run_in_process(*arguments, *LOCAL_OVERRIDES, out=out)


@pytest.fixture(scope="module")
def outputs(root, tmp_path_factory):
    """Trains with validation, resumes that, and evaluates the best and the last checkpoint."""
    directory = tmp_path_factory.mktemp("job")
    episodes = {"episodes": str(root / "unseen"), "max_steps": 4}
    train = {"kind": "train", "trajectories": str(root / "demonstrations"), "windows": 2, "log_every": 1}
    validation = {"every": 1, "trajectories": str(root / "dagger"), "max_windows": 3, "max_episodes": 3}
    stages = {
        "first": train
        | {"checkpoint": str(root / "train1"), "steps": 2, "validation": validation | episodes},
        "second": train | {"checkpoint": "first", "steps": 1, "resume": True},
        "best": {"kind": "eval", "checkpoint": "first/best"} | episodes,
        "last": {"kind": "eval", "checkpoint": "first"} | episodes,
    }
    recipe_path = directory / "recipe.yaml"
    recipe_path.write_text(json.dumps({"shared_caches": [str(root / "latents")], "stages": stages}))
    return run_without_ray("run", recipe_path, out=directory / "root")


@pytest.mark.integration
def test_train_with_validation_stores_best_step(outputs):
    step, value = max(read_curves(outputs["first"])["validation/spl"], key=lambda point: point[::-1])
    assert read_result(outputs["first"])["best"] == {"step": step, "metric": "spl", "value": value}
    assert read_weights(outputs["first"] / "best").keys() == read_weights(outputs["first"]).keys()
    assert not (outputs["first"] / "unfinished").exists()


@pytest.mark.integration
def test_eval_of_best_on_validation_episodes_is_flagged(outputs):
    assert read_result(outputs["best"])["selection_overlap"] == 3
    assert "selection_overlap" not in read_result(outputs["last"])


@pytest.mark.integration
def test_eval_with_best_as_path_equals_recipe_stage(outputs, root, tmp_path):
    arguments = "eval", outputs["first"].parent / "best", f"--episodes={root / 'unseen'}", "max_steps=4"
    assert run_without_ray(*arguments, out=tmp_path)["eval"].name == outputs["best"].name


@pytest.mark.integration
def test_train_with_resume_continues_step_count_and_data_order(outputs):
    first, second = (
        json.loads((outputs[name] / "optimizer.json").read_text()) for name in ("first", "second")
    )
    assert (second["steps"], read_result(outputs["second"])["previous_steps"]) == (3, 2)
    assert second["position"] == first["position"] | {"sample_count": 6}


@pytest.mark.integration
def test_train_with_resume_of_best_exits_2(outputs, root, tmp_path, capsys):
    inputs = [f"--checkpoint={outputs['first']}/best", f"--trajectories={root}/demonstrations"]
    assert main(["train", *inputs, f"--cache={root}/latents", "resume=true", f"--out={tmp_path}"]) == 2
    assert "`resume` needs optimizer state" in capsys.readouterr().err
