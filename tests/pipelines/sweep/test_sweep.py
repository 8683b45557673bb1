"""Named variants, and sweeps over them."""

import json
import shutil
import signal

import numpy as np
import pytest

from infra.tracking.mlflow_store import get_local_tracking_uri
from model.card import Card
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.config.variants import STAGE_TRANSFORMS, VARIANTS, apply_variants
from pipelines.eval.report.uncertainty import compute_intervals
from pipelines.sweep.grid import expand_grid
from pipelines.sweep.table import select_evaluations
from prospect.errors import InputError
from prospect.settings import flatten_mapping
from tests.cluster.jobs import Command, get_tracked_runs
from tests.pipelines.commands import read_result, run_in_process

QUICK_ARGUMENTS = "smoke", "simulator.backend=builtin", "resources.workers=1", "stages.train1.steps=4"
NO_PREDICTION = {"model.prediction.targets": "none"}
SIGLIP_ONLY = NO_PREDICTION | {"model.fusion.form": "none"}
EXPECTED_CHANGES = {
    "both": {},
    "siglip-only": SIGLIP_ONLY,
    "with-cut3r": NO_PREDICTION,
    "2d-only": {"model.prediction.targets": "2d"},
    "3d-only": {"model.prediction.targets": "3d"},
    "streamvln": SIGLIP_ONLY | {"model.keyframe_tokens": "all"},
    "leaky": {"model.prediction.mask": "leaky"},
    "unisolated": {"model.prediction.mask": "unisolated"},
    "vggt": {
        "model.spatial.encoder": "vggt",
        "model.spatial.weights": "data/checkpoints/VGGT-1B/model.safetensors",
    },
    "infinite-vggt": {
        "model.spatial.encoder": "infinite_vggt",
        "model.spatial.weights": "data/checkpoints/StreamVGGT/checkpoints.pth",
    },
}


def diff_settings(recipe, base):
    before = dict(flatten_mapping(base.model_dump()))
    return {
        key: value for key, value in flatten_mapping(recipe.model_dump()) if before.get(key, ...) != value
    }


def test_masked_history_variant_keeps_all_stages():
    paper = load_recipe("paper")
    varied = apply_variants(paper, ["masked-history"])
    assert diff_settings(varied, paper) == {"model.action_history": "masked"}
    assert list(varied.stages) == list(paper.stages)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "masked-history"])
def test_paper_variant_runs_stage_1_and_changes_only_its_settings(name):
    paper = load_recipe("paper")
    varied = apply_variants(paper, [name])
    both = apply_variants(paper, ["stage1"])
    assert diff_settings(varied, both) == EXPECTED_CHANGES[name]
    assert list(varied.stages) == ["r2r", "rxr", "envdrop", "cache1", "train1", "r2r_unseen", "rxr_unseen"]
    assert diff_settings(both, paper) == {
        f"stages.{stage}.{key}": value
        for stage in ("r2r_unseen", "rxr_unseen")
        for key, value in {"checkpoint": "train1", "published": None}.items()
    }


def test_more_demonstrations_variant_replaces_relabels_with_expert_in_new_houses():
    demo = load_recipe("demo")
    relabels, more = (apply_variants(demo, [name]) for name in ("relabels", "more-demonstrations"))
    assert diff_settings(relabels, demo) == {}
    assert select_evaluations(relabels) == select_evaluations(more) == {"unseen": "stage2"}
    assert more.stages["houses_dagger"] == demo.stages["houses"]
    assert {
        key: value for key, value in diff_settings(more, relabels).items() if "houses_dagger" not in key
    } == {
        "stages.dagger.episodes": ["houses_dagger"],
        "stages.dagger.expert_share": 1,
        "stages.dagger.expert.recovery_radius": None,
    }


def test_expand_grid_crosses_axes_and_keeps_scene_seeds():
    demo = load_recipe("demo", ["variants.wide=[both, model.grid=1]"])
    recipes = expand_grid(demo, ["table5,wide", "stages.train1.learning_rate=1e-3,2e-5", "model.window=4"], 2)
    assert list(recipes) == [
        f"{name} stages.train1.learning_rate={rate}"
        for name in ("both", "leaky", "unisolated", "wide")
        for rate in ("1e-3", "2e-5")
    ]
    first, second = recipes["wide stages.train1.learning_rate=2e-5"]
    assert (first.model.grid, first.model.window, first.stages["train1"].learning_rate) == (1, 4, 2e-5)
    houses = {"stages.houses.seed": 0, "stages.unseen.seed": 0}
    assert diff_settings(second, first) == {"seed": 1, "model.seed": 1, **houses}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["leeky"], "Did you mean 'leaky'"),
        (["model.grd=1,2"], "Did you mean 'grid'"),
        (["loop"], "names itself"),
        (["model.grid="], "some values"),
        (["model.spatial.encoder=vgt"], "Did you mean 'vggt'"),
    ],
)
def test_expand_grid_with_invalid_axis_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        expand_grid(load_recipe("demo", ["variants.loop=loop"]), arguments, 1)


def test_intervals_widen_when_seeds_disagree():
    episodes = np.random.default_rng(0).normal(size=(400, 1))
    (agreeing,) = compute_intervals(np.stack([episodes, episodes, episodes]))
    (disagreeing,) = compute_intervals(np.stack([episodes - 1, episodes, episodes + 1]))
    assert agreeing == pytest.approx(compute_intervals(episodes)[0], abs=0.02)
    assert disagreeing[1] - disagreeing[0] > 1.3 > 5 * (agreeing[1] - agreeing[0])


def run_sweep(capsys, root, *arguments):
    code = main(["sweep", *QUICK_ARGUMENTS, f"--out={root}", "--json", *arguments])
    return code, capsys.readouterr()


@pytest.mark.integration
def test_sweep_reuses_outputs_groups_runs_and_compares_variants(root, tmp_path, capsys):
    shutil.copytree(root / "houses", tmp_path / "houses")
    code, first = run_sweep(capsys, tmp_path, "--over", "both", "siglip-only")
    assert code == 0, first.err
    summary = json.loads(first.out)
    stages = "unseen", "demonstrations", "cache1", "train1", "stage1"
    assert [len(list((tmp_path / stage).iterdir())) for stage in stages] == [1, 1, 1, 2, 2]
    assert sum(" s  " in line for line in first.err.splitlines()) == 7
    assert Card.read(tmp_path / summary["outputs"]["siglip-only/train1"]).model.fusion.form == "none"

    both, siglip = summary["table"]
    siglip_metrics, both_metrics = (summary["evals"][f"{name}/stage1"] for name in ("siglip-only", "both"))
    assert (both["ndtw"], both["differences"]) == (pytest.approx(both_metrics["ndtw"]), None)
    assert siglip["differences"]["ne"] == pytest.approx(siglip_metrics["ne"] - both_metrics["ne"])
    assert siglip["intervals"]["ne"][0] < siglip["ne"] < siglip["intervals"]["ne"][1]
    assert "| siglip-only | unseen | 1 |" in (tmp_path / "sweep.md").read_text()

    client, groups = get_tracked_runs(get_local_tracking_uri(tmp_path), tmp_path)
    assert groups.keys() == {"both", "siglip-only"}
    for name, group in groups.items():
        child_runs = client.search_runs(
            [group.info.experiment_id], f"tags.mlflow.parentRunId = '{group.info.run_id}'"
        )
        assert {"train1", "stage1"} <= {run.info.run_name for run in child_runs}
        assert group.data.metrics["unseen.ne"] == summary["evals"][f"{name}/stage1"]["ne"]

    assert run_sweep(capsys, tmp_path, "--over", "both,siglip-only") == (0, (first.out, ""))
    assert main(["report", str(tmp_path), "--name=both/stage1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ne"] == both_metrics["ne"]
    single_run_outputs = run_in_process("run", *QUICK_ARGUMENTS, "--variant=siglip-only", out=tmp_path)
    assert str(single_run_outputs["stage1"]) == summary["outputs"]["siglip-only/stage1"]


@pytest.mark.long
def test_every_variant_trains_exports_and_evaluates_vggt_included(tmp_path, capsys):
    names = [*VARIANTS, *list(STAGE_TRANSFORMS)[1:]]
    code, captured = run_sweep(capsys, tmp_path, "stages.train2.steps=4", "--over", *names)
    assert code == 0, captured.err
    summary = json.loads(captured.out)
    assert [row["variant"] for row in summary["table"]] == names
    assert all(0 < row["ndtw"] < 1 for row in summary["table"])
    output_counts = [
        len(list((tmp_path / name).iterdir())) for name in ("demonstrations", "latents", "train1", "train2")
    ]
    assert output_counts == [1, 3, len(VARIANTS), 3]
    assert read_result(tmp_path / summary["outputs"]["more-demonstrations/dagger"])["expert_share"] == 1


@pytest.mark.faults
def test_interrupted_sweep_resumes_and_reports_diverged_variant(tmp_path):
    over = "--over", "both", "stages.train1.learning_rate=1e-3,1e30", "--seeds=2"
    command = (
        "sweep",
        *QUICK_ARGUMENTS,
        "stages.train1.steps=60",
        "stages.train1.snapshot_every=5",
        f"--out={tmp_path}",
        *over,
    )
    job = Command(*command)
    job.wait_until(lambda: list(tmp_path.glob("train1/*/unfinished/step-*")))
    job.process.terminate()
    assert job.wait_for_exit().code == 128 + signal.SIGTERM, job.stderr
    assert "Saving a snapshot" in job.stderr
    second_job = Command(*command).wait_for_exit()
    assert second_job.code == 1, second_job.stderr
    assert "Resuming after step" in second_job.stderr
    assert second_job.stderr.count("learning_rate=1e30 seed 1, in stage train1: The loss is") == 1
    (row,) = json.loads((tmp_path / "summary.json").read_text())["table"]
    assert (row["variant"], row["seeds"]) == ("both stages.train1.learning_rate=1e-3", 2)
    assert [len(list((tmp_path / name).iterdir())) for name in ("unseen", "latents")] == [1, 2]
