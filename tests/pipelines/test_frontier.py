"""The `frontier` recipe, on the miniature data directory and a tiny Qwen3-VL in the released layout."""

import json

import pytest
import torch

from model.agent import Agent
from model.loading.initialization import init_policy
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from tests.model.released_qwen import write_qwen
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.commands import read_result, run_in_process
from tests.pipelines.serve.robots import compute_local_chunks, request_chunks, run_server
from tests.pipelines.train.test_job import run_without_ray


@pytest.fixture(scope="module")
def overrides(lab, tmp_path_factory):
    """The overrides that fit the recipe to the miniature data."""
    backbone_directory = tmp_path_factory.mktemp("qwen")
    write_qwen(backbone_directory, "qwen3_vl")
    rl = {"steps": 2, "groups": 2, "group_size": 3, "max_steps": 8, "simulators": 1, "learning_rate": 1e-3}
    rl["rewards"] = {"distance": {"weight": 1, "settings": {"max_distance": 100}}}
    return [
        *lab[1],
        f"model.backbone.weights={backbone_directory}",
        "model.backbone.vision=null",
        f"stages.rl={json.dumps(rl)}",
        *(f"stages.{name}.max_steps=16" for name in ("r2r_rl", "rxr_rl")),
    ]


def test_frontier_recipe_trains_masked_qwen3_vl_on_r2r_and_rxr_only():
    recipe = load_recipe("frontier")
    assert recipe.model.backbone.weights == "Qwen/Qwen3-VL-4B-Instruct"
    assert recipe.model.action_history == "masked"
    assert recipe.data.keys() == {"r2r_train", "r2r_val", "rxr_train", "rxr_val"}
    assert recipe.stages["dagger"].expert_share_growth > 0
    assert list(recipe.stages)[-4:] == ["rl", "r2r_rl", "rxr_rl", "comparison"]
    assert not any(stage.published for stage in recipe.stages.values() if stage.kind == "eval")


@pytest.mark.long
@pytest.mark.parametrize(
    ("run_command", "lora"), [(run_in_process, None), (run_without_ray, {"rank": 2})], ids=["Ray", "LoRA"]
)
def test_frontier_recipe_plans_runs_and_serves(overrides, run_command, lora, tmp_path, capsys):
    arguments = (
        "frontier",
        *overrides,
        *(f"stages.{name}.lora={json.dumps(lora)}" for name in ("train2", "rl")),
    )
    assert main(["plan", *arguments, "--json"]) == 0
    estimates = json.loads(capsys.readouterr().out)["stages"]
    assert estimates["train2"]["gpu_hours"] > 0
    assert estimates["rl"]["gpu_hours"] > 0

    outputs = run_command("run", *arguments, out=tmp_path)
    assert list(outputs) == list(load_recipe("frontier").stages)
    assert [read_result(outputs[name])["episodes"] for name in ("r2r_unseen", "rxr_unseen")] == [3, 2]
    assert read_result(outputs["rl"])["skipped_steps"] < 2
    agent = Agent.load(outputs["rl"])
    config = agent.prompt_builder.config
    assert (config.backbone.family, config.action_history) == ("qwen3_vl", "masked")
    initial_weights = init_policy(config).state_dict()
    for name in "projector.2.linear_fc2.weight", "language.model.layers.0.self_attn.q_proj.weight":
        assert not torch.equal(agent.policy.get_parameter(name), initial_weights[name])
    frames = generate_frames(3)
    with run_server(agent) as server:
        chunks = request_chunks(server.create_client().open(INSTRUCTIONS[0]), frames)
    assert chunks == compute_local_chunks(agent, INSTRUCTIONS[0], frames)
