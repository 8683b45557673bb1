"""Validation, curves and kept optimizer state of a real `Trainer` on two ranks, without Ray."""

import dataclasses
import math
import shutil

import pytest
import torch

from benchmarks.ranks import run_on_ranks
from model.agent import Agent
from model.batch import LossNormalizer
from model.card import Card
from model.loading.checkpoint import Checkpoint
from model.modules.training_model import TrainingModel
from navigation.episodes import find_scene, read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.config.stages.validation import Validation
from pipelines.core.curves import read_curves, read_history
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.in_process import evaluate_agent
from pipelines.train.best import get_candidate_directory, select_best_step
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.optimizer_state import locate_optimizer_state
from pipelines.train.spec import ValidationSpec
from prospect.embodiment import Embodiment
from tests.model.tiny import TinyModel
from tests.pipelines.commands import assert_same_weights, read_weights
from tests.pipelines.train.synthetic_spec import TURN_COUNTS, build_spec, run_attempt
from tests.support import DATA

pytestmark = pytest.mark.integration

CONFIGURATIONS = {
    "zero-1": {"zero": 1},
    "zero-2": {"zero": 2},
    "zero-3": {"zero": 3},
    "lora": {"zero": 3, "lora": {"rank": 2}},
}
ROLLOUT_CONFIGURATION = "lora"
"""Only this one rolls out, since starting simulators is slow. All of them get their weights in one way."""
SIMULATOR = SimulatorSettings(backend="builtin")
EMBODIMENT = Embodiment(camera={"width": 64, "height": 48})


def build_run(spec, name, settings, **changes):
    """Return `spec` with the stage's `settings`, the other `changes`, and the output directory `name`."""
    stage = spec.stage.copy_with_overrides(settings)
    return dataclasses.replace(spec, stage=stage, output_directory=spec.output_directory / name, **changes)


def build_validation(spec, has_rollouts):
    if not has_rollouts:
        return ValidationSpec(Validation(every=2, trajectories="held_out"), spec.trajectories, [], SIMULATOR)
    episodes = read_episodes(DATA / "habitat/episodes.json.gz")[:3]
    scenes_directory = DATA / "habitat/scenes"
    tasks = [
        EpisodeTask("test", episode, find_scene(scenes_directory, episode.scene)) for episode in episodes
    ]
    settings = Validation(every=2, trajectories="held_out", episodes="test", max_steps=6, metric="loss")
    return ValidationSpec(settings, spec.trajectories, tasks, SIMULATOR)


def train_all_runs(spec):
    for name, settings in CONFIGURATIONS.items():
        run_attempt(build_run(spec, f"{name}/plain", settings))
        validation = build_validation(spec, name == ROLLOUT_CONFIGURATION)
        run_attempt(build_run(spec, f"{name}/validated", settings, validation=validation))

    restarted = build_run(spec, "restarted", {}, validation=build_validation(spec, False))
    snapshot = run_attempt(restarted, snapshot_step=2)
    run_attempt(restarted, snapshot)  # The first attempt's later steps are stored, as after a crash.

    for name in "zero-2", "lora":
        first = build_run(spec, f"{name}/first", CONFIGURATIONS[name], steps=1, max_optimizer_bytes=math.inf)
        run_attempt(first)
        resumed = build_run(
            spec,
            f"{name}/resumed",
            CONFIGURATIONS[name],
            steps=spec.steps - first.steps,
            start=first.output_directory,
            start_state=locate_optimizer_state(first.output_directory),
            first_sample=first.steps * spec.stage.windows,
        )
        run_attempt(resumed, run_attempt(resumed, snapshot_step=1))


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Every run of `train_all_runs` has finished in a subdirectory of its output directory."""
    directory = tmp_path_factory.mktemp("monitor")
    tiny = TinyModel()
    tiny.save_checkpoint(directory / "start")
    settings = {"steps": 3, "windows": 5, "warmup": 0, "decay_to": 1, "colour_jitter": 0.2}
    spec = build_spec(directory, tiny.config, directory / "start", **settings)
    spec = dataclasses.replace(spec, card=Card.from_model(tiny.config, EMBODIMENT))
    run_on_ranks(2, train_all_runs, spec)
    yield spec
    shutil.rmtree(directory)


def assert_identical_weights(actual_directory, expected_directory):
    torch.testing.assert_close(
        read_weights(actual_directory), read_weights(expected_directory), atol=0, rtol=0
    )


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_validation_leaves_trained_weights_identical(spec, name):
    directory = spec.output_directory / name
    assert_identical_weights(directory / "validated", directory / "plain")
    assert [step for step, _ in read_curves(directory / "validated")["validation/loss"]] == [2, 3]


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_validation_loss_equals_exported_checkpoint_without_augmentation(spec, name):
    """Of six windows in batches of five, the last leaves one rank without a sample."""
    directory = spec.output_directory / name / "validated"
    checkpoint = Checkpoint.open(directory)
    model = TrainingModel(spec.card.model, checkpoint.load_policy(), checkpoint.load_predictors())
    loader = TrainingDataLoader.open(build_run(spec, name, {"colour_jitter": 0}))
    expected_loss = 0
    for positions in range(5), range(5, 6):
        samples = list(map(loader.select_sample, positions))
        normalizer = LossNormalizer([sample.sample for sample in samples])
        batch = normalizer.collate_rows([list(map(loader.read, samples))])
        expected_loss += model(batch).total.item() * len(samples) / len(TURN_COUNTS)
    assert read_history(directory)[spec.steps]["validation/loss"] == pytest.approx(expected_loss, rel=1e-5)


def test_validation_rollouts_equal_evaluation_of_exported_checkpoint(spec):
    directory = spec.output_directory / ROLLOUT_CONFIGURATION / "validated"
    validation = build_validation(spec, True)
    with Simulator.start(SIMULATOR, EMBODIMENT) as simulator:
        protocol = validation.settings.build_protocol()
        result = evaluate_agent(Agent.load(directory), validation.tasks, [simulator], EMBODIMENT, protocol)
    expected_metrics = result.compute_metrics()
    actual_metrics = read_history(directory)[spec.steps]
    assert actual_metrics["validation/missing"] == 0
    for name in "ne", "sr", "spl", "osr":
        assert actual_metrics[f"validation/{name}"] == pytest.approx(expected_metrics[name])


def test_curves_after_restart_equal_uninterrupted_run(spec):
    actual_curves = read_curves(spec.output_directory / "restarted")
    expected_curves = read_curves(spec.output_directory / "zero-2/validated")
    for name in "loss", "gradient_norm", "prediction_error_2d", "copy_error_3d", "validation/loss":
        assert actual_curves[name] == expected_curves[name]
    assert [step for step, _ in actual_curves["host_memory_bytes"]] == [1, 2, 3]
    assert expected_curves["seconds_remaining"][-1] == (3, 0)
    assert all(value > 0 for _, value in expected_curves["cpu_utilisation"])


def test_gradient_norm_is_independent_of_zero_stage(spec):
    names = "zero-1", "zero-2", "zero-3"
    first, *others = (
        dict(read_curves(spec.output_directory / name / "plain")["gradient_norm"]) for name in names
    )
    assert all(norms == pytest.approx(first, rel=1e-3) for norms in others)


def test_best_candidate_of_snapshot_outlives_better_one(spec):
    directory = spec.output_directory / "restarted"
    assert select_best_step(read_history(directory), "loss").step == 3
    assert_identical_weights(get_candidate_directory(directory, 3), directory)
    assert get_candidate_directory(directory, 2).exists()
    assert not get_candidate_directory(spec.output_directory / "zero-2/validated", 2).exists()


def test_resumed_training_at_constant_rate_equals_longer_training(spec):
    directory = spec.output_directory
    assert_identical_weights(directory / "zero-2/resumed", directory / "zero-2/plain")
    assert_same_weights(read_weights(directory / "lora/resumed"), read_weights(directory / "lora/plain"))
    assert not (directory / "zero-2/plain/optimizer").exists()
