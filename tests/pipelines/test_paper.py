"""The paper's recipes, on a miniature of the data directory and tiny checkpoints in the released layouts."""

import json
import shutil

import pytest
import torch

from infra.storage.sequences import SequenceStore
from infra.storage.tables import read_table
from model.agent import Agent
from model.card import Card
from model.cost import CostModel
from model.loading import initialization
from model.loading.weights import get_parameter_shapes
from model.modules.policy import Policy
from model.modules.predictors import Predictors
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.data.frame_datasets import CLIP_KEY_PREFIX
from pipelines.train.dataloader import TrainingDataLoader
from pipelines.train.spec import TrainingSpec
from prospect.embodiment import Embodiment
from prospect.settings import derive_seed
from tests.pipelines.commands import assert_same_weights, read_result, read_weights, run_in_process
from tests.pipelines.in_process import use_in_process_workers


def run_plan(capsys, *arguments):
    code = main(["plan", *arguments, "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_paper_recipe_has_hyperparameters_of_section_iv_a():
    recipe = load_recipe("paper")
    model = recipe.model
    stage1 = recipe.stages["train1"]
    stage2 = recipe.stages["train2"]
    assert (model.window, model.keyframes, model.grid**2, model.prediction.queries) == (8, 8, 196, 9)
    assert (model.prediction.gamma, model.prediction.alpha, model.prediction.beta) == (0.01, 0.25, 0.75)
    for stage in stage1, stage2:
        assert (stage.learning_rate, stage.vision_learning_rate) == (2e-5, 5e-6)
        assert (stage.epochs, stage.windows, stage.weight_decay) == (1, 128, 0)
        assert (stage.colour_jitter, stage.colour_effect_probability) == (0.2, 0.5)
    assert (stage1.warmup, stage2.warmup, stage2.question_share) == (0.075, 0.03, 0.29)
    assert (stage1.decay_to * 2e-5, stage2.decay_to) == (pytest.approx(1.85e-5), 0)
    assert recipe.embodiment == Embodiment()
    assert recipe.stages.keys() - load_recipe("paper-mp3d").stages.keys() == {"scalevln", "mmc4"}


@pytest.mark.integration
def test_paper_recipe_runs_every_stage(paper):
    assert list(paper) == list(load_recipe("paper").stages)
    assert [read_result(paper[name])["episodes"] for name in ("r2r_unseen", "rxr_unseen")] == [3, 2]
    import_results = [read_result(paper[name]) for name in ("r2r", "rxr", "envdrop", "scalevln")]
    assert [result["rendered"] for result in import_results] == [0, 0, 3, 3]
    assert [result["replayed"] for result in import_results] == [3, 2, 3, 3]
    agent = Agent.load(paper["train2"])
    assert agent.policy.projector.fc1.weight.dtype == torch.bfloat16


@pytest.mark.integration
def test_dagger_with_colliding_episode_ids_keeps_all_three_datasets(paper):
    rows = read_table(paper["dagger"] / "trajectories.parquet").to_pylist()
    episode_ids = {"r2r_train": "123", "rxr_train": "12", "envdrop_train": "123"}
    expected_keys = [(name, episode_id) for name in episode_ids for episode_id in episode_ids[name]]
    assert sorted((row["dataset"], row["episode_id"]) for row in rows) == sorted(expected_keys)


@pytest.mark.integration
def test_questions_are_stored_as_exchanges_about_frames(paper):
    def read_exchanges(stage):
        rows = read_table(paper[stage] / "questions.parquet")["exchanges"].to_pylist()
        return [[tuple(exchange.values()) for exchange in row] for row in rows]

    assert (
        read_exchanges("academic_videos")
        == [[(32, "What happens?", "It dawns."), (0, "And then?", "Day.")]] * 2
    )
    assert read_exchanges("scanqa") == [[(5, "What colour?", "grey")]]
    assert read_exchanges("mmc4") == [[(1, "", "B."), (1, "", "C. D.")]]


@pytest.mark.integration
def test_cache_stores_clips_without_siglip_targets(paper):
    (cache_directory,) = (paper["cache1"].parents[1] / "latents").iterdir()
    store = SequenceStore(cache_directory)
    sizes = {
        (
            key.startswith(CLIP_KEY_PREFIX),
            *(len(store.read(key, column, [-1])[0]) for column in ("semantic", "spatial")),
        )
        for key in store.index
    }
    assert sizes == {(False, 9 * 32 * 2, 9 * 16 * 2), (True, 0, 9 * 16 * 2)}
    assert {len(store.read(key, "semantic", [0])[0]) for key in store.index} == {0}


def build_training_spec(trajectories, questions, checkpoint, latents, **settings):
    stage = load_recipe("paper").stages["train2"].copy_with_overrides(settings)
    card = Card.read(checkpoint)
    return TrainingSpec(
        stage,
        card,
        derive_seed(0, "train"),
        3,
        trajectories,
        questions,
        latents / card.teachers,
        start=checkpoint,
        output_directory=latents,
    )


@pytest.mark.integration
def test_dataloader_mixes_71_to_29_and_supervises_only_answers(paper):
    latents = paper["cache1"].parents[1] / "latents"
    data = TrainingDataLoader.open(
        build_training_spec([paper["r2r"]], [paper["youtube_videos"]], paper["train1"], latents)
    )
    questions = [
        sample_spec.sample
        for sample_spec in map(data.select_sample, range(1000))
        if not sample_spec.sample.turns
    ]
    assert len(questions) == 290
    sample = questions[0]
    decode = data.prompt_builder.tokenizer.decode
    assert decode(sample.targets, skip_special_tokens=False) == "It dawns.<|im_end|>Day.<|im_end|>"
    assert [sample.tree.tokens[source + 1] for source in sample.sources] == sample.targets


@pytest.fixture(scope="module")
def cotraining(smoke, root, lab, tmp_path_factory):
    """A float32 model, and a command whose every step is one window and one conversation."""
    output_root = tmp_path_factory.mktemp("cotraining")
    stages = {
        "asked": {"kind": "questions", "annotations": "scanqa_annotations.json", "media": "posed_images"},
        "cache": {
            "kind": "cache",
            "trajectories": str(root / "demonstrations"),
            "questions": "asked",
            "checkpoint": str(root / "train1"),
        },
    }
    recipe = {
        "data_root": str(lab[0] / "co-training_data/ScanNet"),
        "stages": stages,
        "resources": {"gpus": 0},
    }
    (output_root / "recipe.yaml").write_text(
        json.dumps(recipe | {"embodiment": load_recipe("smoke").embodiment.get_fingerprint_fields()})
    )
    with use_in_process_workers():
        questions = run_in_process("run", output_root / "recipe.yaml", out=output_root)["asked"]
    trajectories = smoke.get_output("demonstrations")
    checkpoint = smoke.get_output("train1")
    settings = {"windows": 2, "question_share": 0.5}

    data = TrainingDataLoader.open(
        build_training_spec([trajectories], [questions], checkpoint, output_root / "latents", **settings)
    )
    for step in range(3):
        has_actions = [
            [bool(batch.is_action.any()) for batch in data.load_batches(step, rank, 2)] for rank in (0, 1)
        ]
        assert sorted(has_actions) == [[False], [True]]
    inputs = (
        f"--trajectories={trajectories}",
        f"--questions={questions}",
        f"--checkpoint={checkpoint}",
        f"--cache={output_root}/latents",
    )
    command = [
        "train",
        *inputs,
        *(f"{key}={value}" for key, value in settings.items()),
        "steps=3",
        "learning_rate=1e-3",
    ]
    outputs = run_in_process(*command, "resources={workers: 1, gpus: 0}", out=output_root)
    return command, read_weights(outputs["train"])


@pytest.mark.parametrize("zero", [2, 3])
@pytest.mark.integration
def test_train_rank_with_only_questions_gives_same_weights(cotraining, tmp_path, zero):
    command, expected_weights = cotraining
    output_directory = run_in_process(
        *command, "resources={workers: 2, gpus: 0}", f"zero={zero}", out=tmp_path
    )["train"]
    assert_same_weights(read_weights(output_directory), expected_weights)


@pytest.mark.integration
def test_export_of_released_weights_equals_initial_policy(lab, tmp_path, in_process_workers):
    (tmp_path / "released.yaml").write_text("stages: {released: {kind: export}}")
    overrides = [text for text in lab[1] if not text.startswith("stages")]
    agent = Agent.load(
        run_in_process("run", tmp_path / "released.yaml", *overrides, out=tmp_path)["released"]
    )
    expected = initialization.init_policy(agent.prompt_builder.config).state_dict()
    torch.testing.assert_close(agent.policy.state_dict(), expected, atol=0, rtol=0)


@pytest.mark.integration
def test_plan_agrees_with_run_outputs(lab, paper, capsys):
    code, plan = run_plan(capsys, "paper", *lab[1], "stages.train1.steps=null", "stages.train1.windows=1")
    assert (code, plan["problems"], list(plan["stages"])) == (0, [], list(paper))
    assert plan["stages"]["train1"]["samples"] == read_result(paper["train1"])["windows"]
    assert plan["stages"]["train1"]["published"].startswith("479K")
    frame_count = read_result(paper["cache1"])["computed_frames"]
    assert plan["stages"]["cache1"]["cache_bytes"] == frame_count * 9 * (32 + 16) * 2


@pytest.mark.parametrize("command", ["plan", "run"])
@pytest.mark.integration
def test_missing_inputs_are_all_listed_at_once(lab, tmp_path, capsys, command):
    data = shutil.copytree(lab[0], tmp_path / "data")
    deleted_names = [
        "d/d.glb",
        "000002/rgb/003.jpg",
        "cut3r.pth",
        "model-00002-of-00002.safetensors",
        "3.mp4",
        "scanqa_annotations.json",
    ]
    for name in deleted_names:
        for path in data.rglob(f"*{name}"):
            path.unlink()
    overrides = [text.replace(str(lab[0]), str(data)) for text in lab[1]]
    assert main([command, "paper", *overrides, f"--out={tmp_path}/out"]) == 2
    messages = "".join(capsys.readouterr())
    for name in (
        "d/d.glb",
        "x_r2r_000002 has",
        "x_rxr_000002 has",
        "cut3r.pth",
        "is missing",
        "3.mp4",
        "scanqa_ann",
    ):
        assert name in messages
    assert not (tmp_path / "out").exists()


def test_cost_model_counts_parameters_of_7b_model():
    model = load_recipe("paper").model
    cost = CostModel(model, Embodiment().camera)
    parameter_count = sum(
        torch.Size(shape).numel()
        for module_type in (Policy, Predictors)
        for shape in get_parameter_shapes(module_type, model).values()
    )
    assert cost.total_parameters == pytest.approx(parameter_count, rel=0.002)
    assert cost.spatial_flops == pytest.approx(999e9, rel=0.05)  # Counted on CUT3R's own code.
    assert cost.count_latent_bytes(semantic=True) == 752_640
