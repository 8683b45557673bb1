"""Settings that an existing checkpoint or a finished training stage cannot take are rejected."""

import shutil

import pytest

from model.card import Card
from model.loading.initialization import resolve_spatial_config
from pipelines.cli import main
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.model_overrides import apply_loss_overrides
from prospect.errors import InputError
from tests.model.released import write_cut3r
from tests.model.tiny import build_config
from tests.support import DATA

EPISODES = [f"--episodes={DATA}/habitat/episodes.json.gz", f"--scenes={DATA}/habitat/scenes"]


def copy_checkpoint(directory, model):
    """A checkpoint whose card has `model`. Its tensors are not read."""
    shutil.copytree(DATA / "checkpoint", directory)
    card = Card.from_model(model, Card.read(directory).embodiment)
    (directory / "prospect.json").write_text(card.model_dump_json())
    return str(directory)


def read_card(tmp_path, model, checkpoint, **stages):
    stages = {"eval": {"kind": "eval", "episodes": "unused", "checkpoint": checkpoint}} | stages
    return RunContext(Recipe(model=model, stages=stages), tmp_path).get_card(checkpoint)


LOSS_OVERRIDES = [
    ("model.losses.spatial=5", "model.losses.spatial is 5.0, not None"),
    ("model.losses.semantic=null", "model.losses.semantic is None, not 2.0"),
    ("model.losses=null", "model.losses.semantic is None, not 2.0"),
]
ENCODER_OVERRIDES = [
    ("model.spatial.restart_every=null", "model.spatial.restart_every is None, not 4"),
    ("model.spatial.weights=cut3r.pth", "model.spatial.weights is 'cut3r.pth', not 'random'"),
]


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        *(("train", *case) for case in ENCODER_OVERRIDES),
        *(
            (command, *case)
            for command in ("cache", "dagger", "eval")
            for case in LOSS_OVERRIDES + ENCODER_OVERRIDES
        ),
    ],
)
def test_command_rejects_model_override_with_checkpoint(tmp_path, capsys, command, override, message):
    model = build_config(spatial={"restart_every": 4}, losses={"semantic": 2})
    checkpoint = copy_checkpoint(tmp_path / "checkpoint", model)
    inputs = EPISODES if command in ("dagger", "eval") else [f"--trajectories={tmp_path}"]
    checkpoint_argument = checkpoint if command == "eval" else f"--checkpoint={checkpoint}"
    assert main([command, checkpoint_argument, *inputs, f"--out={tmp_path / 'out'}", override]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_card_accepts_moved_weights_and_rejects_other_weights(tmp_path):
    write_cut3r(tmp_path / "cut3r.pth")
    stored = resolve_spatial_config(build_config(spatial={"weights": str(tmp_path / "cut3r.pth")}))
    checkpoint = copy_checkpoint(tmp_path / "checkpoint", stored)

    def read_model_with_weights(weights):
        return read_card(tmp_path, build_config(spatial={"weights": str(weights)}), checkpoint).model

    moved_path = (tmp_path / "cut3r.pth").rename(tmp_path / "moved.pth")
    assert (
        read_model_with_weights(moved_path)
        == read_model_with_weights(tmp_path / "other_machine/cut3r.pth")
        == stored
    )
    with pytest.raises(InputError, match=r"model\.spatial\.weights is .*does not exist"):
        read_model_with_weights(tmp_path / "typo.pth")
    with pytest.raises(InputError, match=r"model\.spatial\.weights is 'random'"):
        read_model_with_weights("random")
    other = stored.copy_with_overrides({"spatial": {"checksum": "0" * 64}})
    checkpoint = copy_checkpoint(tmp_path / "other", other)
    with pytest.raises(InputError, match=r"model\.spatial\.weights is .*checksum differs"):
        read_model_with_weights(moved_path)


def test_card_accepts_baseline_without_the_loss_that_the_recipe_trains(tmp_path):
    checkpoint = copy_checkpoint(tmp_path / "baseline", build_config())
    model = build_config(losses={"spatial": 5})
    train = {"kind": "train", "trajectories": "unused"}
    assert read_card(tmp_path, model, checkpoint, train=train).model.losses == {}
    with pytest.raises(InputError, match=r"model\.losses\.spatial"):
        read_card(tmp_path, model, checkpoint)


@pytest.mark.parametrize(
    ("fields", "expected_weights"),
    [
        ({}, {"semantic": 2, "spatial": 0.75}),
        ({"losses": {}}, {"semantic": 0.25, "spatial": 0.75}),
        ({"losses": {"spatial": 5}}, {"semantic": 0.25, "spatial": 5}),
        ({"prediction": {"gamma": 4}}, {"semantic": 2, "spatial": 3}),
    ],
)
def test_train_stage_takes_recipe_loss_weights_over_checkpoint(tmp_path, fields, expected_weights):
    stored = build_config(losses={"semantic": 2}).copy_with_overrides({"prediction": {"gamma": 1}})
    checkpoint = copy_checkpoint(tmp_path / "checkpoint", stored)
    train = {"kind": "train", "trajectories": "unused", "checkpoint": checkpoint}
    recipe = Recipe(model=build_config(**fields), stages={"train": train})
    config = apply_loss_overrides(recipe, RunContext(recipe, tmp_path).get_model_config(checkpoint))
    assert config.loss_weights == {"navigation": 1} | expected_weights


@pytest.mark.parametrize("command", ["plan", "run"])
@pytest.mark.integration
def test_finished_stage_rejects_new_export_every(root, tmp_path, capsys, command):
    copy = shutil.copytree(root, tmp_path / "root")
    overrides = ["simulator.backend=builtin", "stages.train2.export_every=5"]
    assert main([command, "smoke", *overrides, f"--out={copy}"]) == 2
    output = capsys.readouterr()
    assert "export_every=5 cannot take effect" in output.out + output.err
    assert "step-15" in output.out + output.err
    assert len(list((copy / "train2").iterdir())) == 1
