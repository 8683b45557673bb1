"""The `rl` stage through the commands."""

import json

import pytest

from navigation.episodes import read_episodes
from pipelines.cli import main
from pipelines.core.curves import read_curves
from pipelines.data.training_data import TRAINING_DATA_FILE, TrainingData
from prospect.files import read_json
from tests.pipelines.commands import read_result, read_weights, run_prospect
from tests.support import DATA, build_simulator_settings

RL_STAGE = {
    "kind": "rl",
    "episodes": "rl_houses",
    "checkpoint": "train2",
    "steps": 3,
    "groups": 4,
    "group_size": 4,
    "max_steps": 40,
    "success_distance": 1,
    "rewards": {"success": 1, "ndtw": 1, "distance": 1},
    "kl_weight": 0.01,
    "latent_loss": True,
    "learning_rate": 1e-4,
    "simulators": 1,
    "validation": {"episodes": "unseen", "every": 2, "max_steps": 24},
}
CURVE_NAMES = "reward", "entropy", "kl", "clip_fraction", "dropped_group_share", "loss_2d", "loss_3d"


@pytest.fixture
def run_plan(tmp_path, capsys):
    """A function that returns the exit code and the output of `plan` for a stage with `overrides`."""
    files = {"episodes": str(DATA / "habitat/episodes.json.gz"), "scenes": str(DATA / "habitat/scenes")}
    stage = {"kind": "rl", "episodes": "house", "checkpoint": str(DATA / "checkpoint"), "steps": 10}
    recipe = {"simulator": {"backend": "builtin"}, "resources": {"workers": 1, "gpus": 0}}
    recipe |= {"data": {"house": files}, "stages": {"rl": stage}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))

    def run_plan(*overrides):
        code = main(
            ["plan", str(tmp_path / "recipe.yaml"), *overrides, f"--out={tmp_path / 'root'}", "--json"]
        )
        return code, capsys.readouterr().out

    return run_plan


def test_plan_estimates_rollouts_and_the_cost_of_the_reference_policy(run_plan):
    code, output = run_plan()
    assert code == 0
    estimate = json.loads(output)["stages"]["rl"]
    assert (estimate["steps"], estimate["samples"]) == (10, 10 * 2 * 32 * 8)
    with_kl = json.loads(run_plan("stages.rl.kl_weight=0.1")[1])["stages"]["rl"]
    assert with_kl["gpu_hours"] > estimate["gpu_hours"] > 0
    assert with_kl["gpu_bytes"] == estimate["gpu_bytes"] + estimate["checkpoint_bytes"]


def test_plan_with_ndtw_reward_and_no_ground_truth_reports_it(run_plan):
    code, output = run_plan("stages.rl.rewards.ndtw=1")
    assert code == 2
    assert "needs the ground truth" in output


@pytest.mark.long
@pytest.mark.parametrize("backend", ["builtin", "habitat"])
def test_smoke_with_rl_stage_trains_validates_and_records_its_episodes(tmp_path, backend):
    stages = dict.fromkeys(["stage1", "shuffled", "blind", "report"]) | {
        "rl_houses": {"kind": "generate", "houses": 2, "episodes_per_scene": 4},
        "rl": RL_STAGE,
        "after": {"kind": "eval", "episodes": "rl_houses", "checkpoint": "rl/best", "max_steps": 24},
        "comparison": {"kind": "report", "videos": 0},
    }
    simulator = f"simulator={build_simulator_settings(backend).model_dump_json()}"
    run = run_prospect("run", "smoke", simulator, f"stages={json.dumps(stages)}", "--out", tmp_path)
    output_directory = run.get_output("rl")
    result = read_result(output_directory)
    assert (result["steps"], result["skipped_steps"]) == (3, 0)
    curves = read_curves(output_directory)
    assert all(len(curves[name]) == 3 for name in CURVE_NAMES)
    assert [step for step, _ in curves["validation/spl"]] == [2, 3]
    name = "policy.language.model.layers.0.mlp.up_proj.weight"
    assert not read_weights(output_directory)[name].equal(read_weights(run.get_output("train2"))[name])

    def read_episode_keys(stage):
        return set(read_json(run.get_output(stage) / TRAINING_DATA_FILE, TrainingData).iterate_episodes())

    episode_count = len(read_episodes(run.get_output("rl_houses") / "episodes.json.gz"))
    assert read_episode_keys("rl") > read_episode_keys("train2")
    assert len(read_episode_keys("rl") - read_episode_keys("train2")) == episode_count
    assert run.summary["evals"]["after"]["simulator"].startswith(backend)
    assert run.summary["evals"]["after"]["training_overlap"]
