"""The `examples` package, installed outside the checkout, and plugins on a cluster that lacks them."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

from model.batch import Labels
from model.card import Card
from pipelines.core.source import SOURCE_ROOT
from prospect.actions import Action
from tests.cluster.services import create_cluster
from tests.model.tiny import TinyModel, build_config, generate_frames
from tests.pipelines.commands import PROSPECT

EXAMPLES = SOURCE_ROOT / "examples"
RECIPE = EXAMPLES / "recipe.yaml"
SIMULATOR = "simulator.backend=builtin"


def build_wheel(project_directory, output_directory):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
    subprocess.run(command, cwd=project_directory, check=True)
    return next(output_directory.glob("*.whl"))


def run_command(program, *arguments, cwd, environment):
    """Run `prospect`, which must succeed, and return its JSON output."""
    result = subprocess.run(
        [program, *arguments, "--json"], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def has_progress_head(checkpoint):
    with safe_open(Path(checkpoint, "predictors.safetensors"), "pt") as file:
        names = file.keys()
    return any("loss_progress" in name for name in names)


def get_encoder_name(checkpoint):
    return Card.read(Path(checkpoint), load_plugins=False).model.spatial.encoder


@pytest.fixture(scope="module")
def examples_wheel(tmp_path_factory):
    return build_wheel(EXAMPLES, tmp_path_factory.mktemp("examples"))


def test_colour_encoder_averages_features_over_turns(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    settings = {"width": 4, "decay": 0.25}
    encoder = TinyModel(
        spatial={"encoder": "prospect_examples.colours:ENCODER", "settings": settings}
    ).spatial
    first_frame, second_frame = torch.from_numpy(generate_frames(2)).split(1)
    first_features, states = encoder(first_frame, [None])
    second_features, _ = encoder(second_frame, [None])
    averaged_features, _ = encoder(second_frame, states)
    assert averaged_features.shape == (1, 4, 4)
    torch.testing.assert_close(averaged_features, 0.25 * first_features + 0.75 * second_features)


def test_progress_loss_is_weighted_squared_error_of_progress(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from prospect_examples.progress import ProgressLoss, ProgressSettings

    loss = ProgressLoss(ProgressSettings(hidden_size=3))
    head_output = loss.build_head(build_config())(torch.zeros(2, 32))
    labels = Labels(head_output[:, 0] + torch.tensor([2.0, 5.0]), torch.tensor([0.5, 0.0]))
    torch.testing.assert_close(loss.compute_term(None, None, head_output, labels), torch.tensor(2.0))


def test_brightest_policy_turns_to_light_and_stops_after_max_turns(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from prospect_examples.brightest import BrightestPolicy, BrightestSettings

    policy = BrightestPolicy(BrightestSettings(max_turns=1))
    frames = np.zeros((2, 6, 9, 3), np.uint8)
    frames[0, :, :3] = 255
    frames[1, :, 6:] = 255
    states = [policy.start("Go."), policy.start("Go.")]
    assert [chunk[0] for chunk in policy.step(states, frames)] == [Action.LEFT, Action.RIGHT]
    assert policy.step(states, frames) == [[Action.STOP], [Action.STOP]]


@pytest.mark.integration
def test_run_examples_recipe_uses_loss_encoder_and_policy(examples_wheel, tmp_path):
    zipfile.ZipFile(examples_wheel).extractall(tmp_path / "installed")
    # The relative entry is not valid in the workers' directory, so they depend on the setup hook.
    environment = os.environ | {"PYTHONPATH": f"installed:{SOURCE_ROOT}"}
    arguments = "run", RECIPE, SIMULATOR, "--variant=progress", "--variant=colours", "--out=run"
    summary = run_command(PROSPECT, *arguments, cwd=tmp_path, environment=environment)
    assert has_progress_head(summary["checkpoint"])
    assert get_encoder_name(summary["checkpoint"]) == "colours"
    assert [summary["evals"][stage]["episodes"] for stage in ("stage1", "heuristic")] == [8, 8]


@pytest.mark.long
def test_submit_sweeps_installed_examples_against_baseline(examples_wheel, tmp_path):
    """The new environment has only the two wheels, and takes their dependencies from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    wheels = build_wheel(SOURCE_ROOT, tmp_path / "dist"), examples_wheel
    pip = sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"
    subprocess.run([*pip, "install", "--no-deps", "--no-index", *wheels], env=environment, check=True)
    (site_directory,) = tmp_path.glob("env/lib/*/site-packages")
    (site_directory / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(RECIPE, tmp_path)

    with create_cluster() as cluster:
        cluster.start()
        summary = run_command(
            tmp_path / "env/bin/prospect",
            *("submit", "recipe.yaml", SIMULATOR, f"--out={tmp_path}/sweep", f"--address={cluster.url}"),
            *("--over", "baseline", "progress", "colours"),
            cwd=tmp_path,
            environment=environment | {"RAY_AUTH_TOKEN": cluster.token},
        )

    labels = "baseline", "progress", "colours"
    checkpoints = [summary["outputs"][f"{label}/train1"] for label in labels]
    assert list(map(has_progress_head, checkpoints)) == [False, True, False]
    assert list(map(get_encoder_name, checkpoints)) == ["cut3r", "cut3r", "colours"]
    for label in labels:
        assert summary["evals"][f"{label}/stage1"]["episodes"] == 8
        assert label in (tmp_path / "sweep/sweep.md").read_text()
    assert summary["evals"]["baseline/heuristic"]["episodes"] == 8


@pytest.mark.long
def test_run_on_cluster_uploads_working_directory_modules_and_detects_edit(tmp_path):
    for name in "colours", "progress", "brightest":
        shutil.copy(EXAMPLES / f"prospect_examples/{name}.py", tmp_path / f"my_{name}.py")
    (tmp_path / "mine.yaml").write_text(
        f"extends: {RECIPE}\n"
        "model: {spatial: {encoder: 'my_colours:ENCODER'}}\n"
        "stages:\n"
        "  train1: {losses: {progress: {weight: 0.1, plugin: 'my_progress:ProgressLoss'}}}\n"
        "  heuristic: {policy: 'my_brightest:BrightestPolicy'}\n"
    )
    arguments = "run", "mine.yaml", SIMULATOR, "--out=run"
    with create_cluster() as cluster:
        cluster.start()
        environment = cluster.get_driver_environment()
        summary = run_command(PROSPECT, *arguments, cwd=tmp_path, environment=environment)
        with (tmp_path / "my_progress.py").open("a") as file:
            file.write("EDITED = True\n")
        rerun = subprocess.run(
            [PROSPECT, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert has_progress_head(summary["checkpoint"])
    assert get_encoder_name(summary["checkpoint"]) == "my_colours:ENCODER"
    assert rerun.returncode == 2
    assert f"The source code has changed since {summary['checkpoint']}" in rerun.stderr
