"""Bad input gets one message that names the cause, before anything is written or started."""

import json
import subprocess
import sys

import pytest

from infra.cluster.resources import Resources
from pipelines.cli import main
from pipelines.config.loader import PACKAGED_RECIPES, RECIPES_DIRECTORY, load_recipe
from pipelines.orchestration.hardware import Machine, check_fit
from tests.support import DATA

EPISODES = DATA / "habitat/episodes.json.gz"


@pytest.fixture
def get_cli_error(tmp_path, capsys):
    def get_cli_error(*arguments):
        assert main([*map(str, arguments), f"--out={tmp_path / 'out'}"]) == 2
        output = capsys.readouterr()
        assert (output.out, output.err.count("error:")) == ("", 1)
        assert not (tmp_path / "out").exists()
        return output.err

    return get_cli_error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "stages.train1.learning_rat=1",
            "stages.train1.learning_rat is not a setting. Did you mean 'learning_rate'?",
        ),
        ("model.backbone.vision.hiden_size=8", "Did you mean 'hidden_size'?"),
        ("sede=1", "Did you mean 'seed'?"),
        ("stages.train3.steps=1", "stages.train3 has no `kind`"),
        ("stages.train1.steps=0", "stages.train1.steps: Input should be greater than 0"),
        (
            "model.backbone.language.num_attention_heads=7",
            "hidden_size must be a multiple of num_attention_heads",
        ),
        ("model.prompt.observation=hello", "observation must hold {frame} exactly once"),
        ("seed", "Write KEY=VALUE"),
        (
            "stages.stage2.checkpoint=train22",
            "in stage stage2: train22 is not a stage, and no such path exists. Did you",
        ),
        ("stages.dagger.checkpoint=train2", "'train2' does not come before it"),
        ("stages.stage2.checkpoint=dagger", "It needs checkpoint, but the stage 'dagger' makes trajectories"),
        ("stages.dagger.expert.recovery_radius=0.4", "recovery_radius must be greater than waypoint_radius"),
        ("stages.demonstrations.expert.recovery_radius=1", "applies only to a `dagger` stage"),
        ("stages.cache2=null", "No stage before it caches the latents of 'dagger'"),
        ("stages.houses.scenes=nowhere.glb", "nowhere.glb"),
        ("model=null", "It needs a model"),
        ("cache=gs://bucket/latents", "neither a path nor s3://"),
        ("simulator.python=/no/python", "cannot run /no/python"),
    ],
)
@pytest.mark.integration
def test_run_invalid_override_reports_cause(get_cli_error, override, message):
    assert message in get_cli_error("run", "smoke", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: demo\nseed: 1\nseed: 2\n", "'seed' is given twice at line 3"),
        ("stages: [", "is not valid YAML"),
        ("", "is not a recipe"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: dem", "Did you mean 'demo'?"),
    ],
)
def test_run_invalid_recipe_file_reports_cause(get_cli_error, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    assert message in get_cli_error("run", tmp_path / "mine.yaml")


@pytest.mark.integration
def test_command_missing_file_reports_path(get_cli_error, tmp_path):
    assert "house.glb" in get_cli_error("dagger", "--episodes", EPISODES, "--scenes", tmp_path)
    (tmp_path / "house").mkdir()
    (tmp_path / "house/house.glb").write_bytes((DATA / "habitat/scenes/house/house.glb").read_bytes()[:-1])
    assert "house.glb is not a complete .glb" in get_cli_error(
        "dagger", "--episodes", EPISODES, "--scenes", tmp_path
    )
    assert "needs --scenes" in get_cli_error("dagger", "--episodes", EPISODES)
    assert "x.json does not exist" in get_cli_error(
        "dagger", "--episodes", tmp_path / "x.json", "--scenes", tmp_path
    )
    assert "is not a checkpoint" in get_cli_error(
        "eval", tmp_path, "--episodes", EPISODES, "--scenes", tmp_path
    )


@pytest.mark.integration
def test_run_missing_gl_library_names_package(get_cli_error, monkeypatch, tmp_path):
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", str(tmp_path))
    assert "apt-get install libegl1" in get_cli_error("run", "smoke", "simulator.backend=builtin")


def test_packaged_recipes_match_recipe_files():
    assert set(PACKAGED_RECIPES.values()) == set(RECIPES_DIRECTORY.glob("*.yaml"))


def test_load_recipe_with_bom_and_crlf_is_unchanged(tmp_path):
    path = tmp_path / "ma recette.yaml"
    path.write_text(PACKAGED_RECIPES["smoke"].read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(path)) == load_recipe("smoke")


def test_load_recipe_override_changes_only_that_field():
    base = load_recipe("demo")
    changed = load_recipe("demo", ["stages.train1.learning_rate=2e-5"])
    assert changed.stages["train1"] == base.stages["train1"].model_copy(update={"learning_rate": 2e-5})
    assert changed.stages["train2"] == base.stages["train2"]


@pytest.mark.integration
def test_cli_import_loads_no_heavy_library():
    program = (
        "import sys, pipelines.cli, pipelines.orchestration.runner\n"
        "print({'torch', 'ray', 'mlflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


@pytest.mark.parametrize("removed", [["blind"], ["stage1", "stage2", "shuffled", "blind"]])
@pytest.mark.integration
def test_plan_without_evaluations_drops_report(removed, capsys):
    assert main(["plan", "demo", *(f"stages.{name}=null" for name in removed), "--json"]) == 0
    assert ("report" in json.loads(capsys.readouterr().out)["stages"]) == (len(removed) < 4)


@pytest.mark.integration
def test_plan_oversized_stage_is_listed_and_succeeds(capsys):
    assert main(["plan", "smoke", "resources.workers=1", "stages.train2.resources.workers=9999"]) == 0
    assert "need another, or a cluster:\n  train2: 9999 workers with 1 CPUs" in capsys.readouterr().out


def test_check_fit_insufficient_gpu_memory_reports_shortfall():
    requirements = {
        "small": (Resources(), 20e9),
        "large": (Resources(), 30e9),
        "cpu": (Resources(gpus=0), 30e9),
    }
    ((name, reason),) = check_fit(requirements, Machine(8, [80e9, 24e9]))["shortfalls"].items()
    assert (name, reason[:44]) == ("large", "About 30.0 GB do not fit a GPU of 24.0 GB. R")
