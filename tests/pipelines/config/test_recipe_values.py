"""A value in a recipe file or an override is applied as written, or rejected."""

import pytest

from pipelines.cli import main
from pipelines.config.loader import load_recipe
from prospect.errors import InputError
from tests.support import DATA


@pytest.fixture
def load_text(tmp_path):
    def load_recipe_text(text):
        path = tmp_path / "recipe.yaml"
        path.write_text(f"extends: smoke\n{text}\n")
        return load_recipe(str(path))

    return load_recipe_text


@pytest.mark.parametrize(
    ("name", "message"),
    [("date.yaml", "seed: Input should be a valid integer"), ("longalias.yaml", "'s' has over 20,000 char")],
)
def test_plan_rejects_recipe_case(name, message, capsys):
    assert main(["plan", str(DATA / "cases/recipes" / name)]) == 2
    error = capsys.readouterr().err
    assert name in error
    assert message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stages:\n  stage2:\n    success_distance:", r"'success_distance' has no value.* at line 4"),
        ("stages:\n  stage2:\n    # success_distance: 2", "'stage2' has no value"),
        ("stages: {stage2: {success_distance}}", "'success_distance' has no value"),
        ("shared_caches:\n  -", "an item of 'shared_caches' has no value"),
        ("stages: {blnd: null}", "stages.blnd is null.*Did you mean 'blind'"),
        ("stages: {train1: {epochs: 3}}", "stages.train1.epochs .* inherits steps=40"),
        ("stages: {train1: {steps: 0100}}", "'steps' would be read in base 8"),
        ("stages: {train1: {snapshot_minutes: 1:30}}", "'snapshot_minutes' would be read in base 8 or 60"),
        ("seed: !!timestamp 2024-13-45", "unsupported tag timestamp"),
        ("seed: !!int x", "not a valid int"),
        ("seed: !!bool x", "not a valid bool"),
        ("seed: !!float ''", "not a valid float"),
        ("seed: 0x_", "not a valid int"),
        ("seed: " + "9" * 5000, "not a valid int"),
        ("seed: =", "seed: Input should be a valid integer"),
        ('cache: "a\\0"', "NUL character"),
        ('cache: "\\ud83d"', "unpaired surrogate"),
        ('cache: "\\U00FFFFFF"', "not valid YAML"),
        ("? [a, b]\n: 1", "is a list or a mapping"),
        ("a: &a [*a]", "nested over 50 levels"),
        (f"a: &a {'x' * 9000}\nb: [{'*a,' * 200}]", "expands to over 1,000,000 characters"),
        (f"a: &a {'x' * 9000}\nb: [{'{*a : 1},' * 200}]", "expands to over 1,000,000 characters"),
        (f"a: &a [{'1,' * 400}]\nb: [{'*a,' * 400}]", "expands to over 100,000 values"),
    ],
    ids=lambda value: value[:40],
)
def test_load_recipe_rejects_file_value(load_text, text, message):
    with pytest.raises(InputError, match=message) as error:
        load_text(text)
    assert "recipe.yaml" in str(error.value)


@pytest.mark.parametrize("base", ["", "false", "[demo, smoke]", "~no-such-user/a.yaml", "x" * 5000], ids=len)
def test_load_recipe_rejects_invalid_extends(tmp_path, base):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"extends: {base}\nstages: {{houses: {{kind: generate, houses: 1}}}}")
    with pytest.raises(InputError, match=r"extends|cannot be read"):
        load_recipe(str(path))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.stage2.success_distance=", "has no value"),
        ("stages.stage2.success_distance= # 2", "has no value"),
        ("stages.stage2={success_distance: }", "has no value"),
        ("stages.stage2.sucess_distance=null", "Did you mean 'success_distance'"),
        ("stages.train1.epochs=3", "inherits steps=40"),
        ("stages.train1.export_every=true", "export_every is not a boolean setting"),
        (
            "model={losses: {spatial: 5}, prediction: {targets: 2d}}",
            "losses.spatial needs prediction.targets",
        ),
        ("a." * 2000 + "a=1", "nested over 50 levels"),
    ],
    ids=lambda value: value[:40],
)
def test_load_recipe_rejects_override(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("smoke", [override])


@pytest.mark.integration
def test_run_rejects_question_share_without_questions(tmp_path, capsys):
    assert main(["run", "smoke", "stages.train1.question_share=0.5", f"--out={tmp_path / 'out'}"]) == 2
    assert "`question_share` has no effect without `questions`" in capsys.readouterr().err


def test_load_recipe_explicit_null_restores_default(load_text):
    recipe = load_text("stages: {stage2: {success_distance: null, control: ~}}")
    assert recipe.stages["stage1"].success_distance == 1
    assert recipe.stages["stage2"].success_distance == 3


def test_load_recipe_applies_epochs_when_steps_is_removed():
    stage = load_recipe("smoke", ["stages.train1.epochs=3", "stages.train1.steps=null"]).stages["train1"]
    assert stage.epochs == 3
    assert stage.steps is None


def test_load_recipe_reads_date_as_text(load_text):
    assert load_text("data_root: 2024-01-05").data_root == "2024-01-05"


def test_run_rejects_override_that_variant_replaces(tmp_path, capsys):
    arguments = ["smoke", "--variant=leaky", "model.prediction.mask=unisolated", f"--out={tmp_path / 'out'}"]
    assert main(["run", *arguments]) == 2
    assert (
        "model.prediction.mask has no effect, because --variant sets it to 'leaky'" in capsys.readouterr().err
    )
