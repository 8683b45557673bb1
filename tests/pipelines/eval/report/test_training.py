"""The training curves and DAgger statistics of a report."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from pipelines.core.curves import read_curves, write_history
from pipelines.core.outputs import Manifest, Output
from pipelines.eval.storage import METADATA_FILE
from tests.pipelines.commands import read_result
from tests.pipelines.eval.scripted import (
    EPISODES,
    get_cli_error,
    get_cli_json,
    roll_out_actions,
    score_rows,
    store_result,
)
from tests.support import load_json

TRAINING_RESULT = {"steps": 1000, "windows": 9, "final_loss": 0.5}


def write_output(root, name, product, made_from, result, parent=None):
    manifest = Manifest(
        product=product,
        fingerprint="f",
        source=None,
        made_from=made_from,
        files={"file": name},
        result=result,
        seconds=1,
        parent=parent,
    )
    output = Output(root / name / "0123456789ab", manifest)
    output.write_manifest()
    return output


@pytest.fixture
def evaluation(simulator, tmp_path):
    """An evaluation of `second/best` in a root that has moved. `first` and `dagger` are of 0.5.0."""
    first = write_output(tmp_path, "first", "checkpoint", {"kind": "train"}, TRAINING_RESULT)
    write_output(tmp_path, "unrelated", "checkpoint", {"kind": "train"}, TRAINING_RESULT)
    statistics = {"trajectories": 50, "turns": 400, "expert_share": 0.25, "outcomes": {"stopped": 49}}
    dagger = write_output(
        tmp_path, "dagger", "trajectories", {"kind": "dagger", "checkpoint": first.checksum}, statistics
    )
    inputs = {"kind": "train", "checkpoint": first.checksum, "recordings": [dagger.checksum, "deleted"]}
    best = {"step": 500, "metric": "sr", "value": 0.4}
    second = write_output(tmp_path, "second", "checkpoint", inputs, TRAINING_RESULT | {"best": best})
    errors = {
        "prediction_error_2d": 0.1,
        "copy_error_2d": 0.2,
        "prediction_error_3d": 0.1,
        "copy_error_3d": 0.3,
    }
    history = {step: {"loss": 1 / step, "gradient_norm": 1, **errors} for step in range(1, 1001)}
    for step, success_rate in (500, 0.4), (1000, 0.3):
        validation = {"sr": success_rate, "prediction_error_3d": 0.4, "copy_error_3d": 0.3}
        history[step] |= {f"validation/{name}": value for name, value in validation.items()}
    write_history(second.directory, history)
    output = write_output(
        tmp_path, "eval", "results", {"kind": "eval"}, {}, "/moved/second/0123456789ab/best"
    )
    return store_result(output.directory, score_rows([roll_out_actions(simulator, "S")]))


def test_report_has_ancestors_of_checkpoint_and_compares_with_copying(evaluation, tmp_path, capsys):
    actual = get_cli_json(capsys, "report", evaluation, "--out", tmp_path / "report.md")
    assert [entry["name"] for entry in actual["training"]] == ["first", "second"]
    (dagger,) = actual["dagger"]
    assert (dagger["outcomes"], dagger["policy"]) == ({"stopped_by_expert": 49}, None)
    text = (tmp_path / "report.md").read_text()
    assert (
        "The 2D predictor beats copying the current frame, with a training error of 0.1 against 0.2." in text
    )
    assert "3D predictor does not beat copying the current frame, with a validation error of 0.4" in text
    assert "first: Up to release 0.5.0" in text
    assert "| dagger | 50 | 400 | 25.0 | 49 | 0 | unknown | unknown | unknown | unknown |" in text


def test_report_after_deleting_training_omits_it(evaluation, tmp_path, capsys):
    shutil.rmtree(tmp_path / "second")
    assert get_cli_json(capsys, "report", evaluation)["training"] == []


@pytest.mark.usefixtures("evaluation")
def test_report_of_training_output_needs_no_evaluation(tmp_path, capsys):
    actual = get_cli_json(capsys, "report", tmp_path / "dagger")
    assert (actual["results"], actual["training"][0]["name"], len(actual["dagger"])) == ([], "first", 1)
    assert "none is named" in get_cli_error(capsys, "report", tmp_path / "dagger", "--success-distance=1")


def test_report_of_selection_episodes_has_warning(evaluation, tmp_path, capsys):
    files = [tmp_path / f"report.{suffix}" for suffix in ("md", "html")]
    metadata = load_json(evaluation / METADATA_FILE)
    metadata["scenes"] = {}
    metadata["overlap"]["selection"] = [EPISODES[0].id]
    (evaluation / METADATA_FILE).write_text(json.dumps(metadata))
    get_cli_json(capsys, "report", evaluation, *(f"--out={file}" for file in files))
    assert [file.read_text().count("CHOSEN ON 1 OF THESE EPISODES") for file in files] == [1, 2]


@pytest.mark.integration
@pytest.mark.usefixtures("evaluation")
def test_page_draws_curves_with_validation_and_baseline(open_page, tmp_path, capsys):
    get_cli_json(capsys, "report", tmp_path / "second", "--out", tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")
    expect(page.locator("#browser")).to_be_hidden()
    chart = page.locator("figure", has_text="3D predictor")
    assert chart.locator(".chart-legend span").all_text_contents() == [
        "training 0.1",
        "training copy 0.3",
        "validation 0.4",
        "validation copy 0.3",
    ]
    assert len(chart.locator("polyline").first.get_attribute("points").split()) == 400
    page.get_by_role("img", name="SR").press("ArrowLeft")
    expect(page.locator("figure", has_text="SR")).to_contain_text("validation 40")
    expect(page.get_by_role("img", name="gradient_norm")).to_be_hidden()
    page.get_by_text("1 more curves").press("Enter")
    expect(page.get_by_role("img", name="gradient_norm")).to_be_visible()


@pytest.mark.integration
def test_report_of_smoke_run_has_its_curves_and_dagger_statistics(smoke, capsys):
    actual = get_cli_json(capsys, "report", smoke.get_output("stage2"))
    assert [entry["name"] for entry in actual["training"]] == ["train1", "train2"]
    assert actual["training"][1]["final"]["loss"] == read_curves(smoke.get_output("train2"))["loss"][-1][1]
    assert actual["dagger"][0]["policy"] == read_result(smoke.get_output("dagger"))["policy"]
    text = (smoke.get_output("report") / "tables.md").read_text()
    assert all(
        phrase in text for phrase in ("train2: The 2D predictor", "train2: The 3D predictor", "## DAgger")
    )
