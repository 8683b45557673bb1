"""Publishing to and loading from the hub, with the real client and a loopback server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from pipelines.api import InputError, load_agent, load_results, run_recipe
from pipelines.core.checkpoints import locate_checkpoint
from pipelines.core.weights import HubRevisions
from tests.pipelines.eval.scripted import get_cli_error, get_cli_json
from tests.pipelines.publish.helpers import edit_model
from tests.pipelines.publish.hub_server import TOKEN, Repository
from tests.support import DATA

EPISODE_FILES = {"episodes": str(DATA / "habitat/episodes.json.gz"), "scenes": str(DATA / "habitat/scenes")}


def test_publish_uploads_only_checkpoint_files_privately_without_local_paths(hub, checkpoint, capsys):
    edit_model(
        checkpoint,
        backbone={"weights": "/home/someone/models/llava"},
        spatial={"weights": "s3://someone/cut3r.pth"},
    )
    (checkpoint / "optimizer").mkdir()
    for name in "optimizer/rank-0.safetensors", "optimizer.json", "curves.jsonl", ".env", "README.md":
        (checkpoint / name).write_text("someone")
    result = get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent")

    repository = hub.repositories["lab/agent"]
    assert repository.private
    assert result["reference"] == f"hf://lab/agent@{repository.resolve_commit()}"
    assert sorted(repository.files) == result["files"]
    assert result["files"] == [
        "README.md", "licences.json", "policy.safetensors", "predictors.safetensors", "prospect.json",
        "spatial.safetensors", "tokenizer.json",
    ]  # fmt: skip
    for content in repository.files.values():
        assert not any(text.encode() in content for text in ("someone", TOKEN, str(checkpoint.parent)))
    assert json.loads(repository.files["prospect.json"])["model"]["backbone"]["weights"] == "./llava"

    frames = np.random.default_rng(0).integers(0, 256, (1, 48, 64, 3), np.uint8)
    agents = load_agent("hf://lab/agent", device="cpu"), load_agent(checkpoint, device="cpu")
    actual, expected = (agent.step([agent.start("go left")], frames)[0] for agent in agents)
    assert np.array_equal(actual.logits, expected.logits)


@pytest.mark.parametrize(("private", "options"), [(False, []), (True, ["--public"])])
def test_publish_to_repository_of_other_visibility_uploads_nothing(hub, checkpoint, capsys, private, options):
    hub.repositories["lab/agent"] = Repository(private)
    assert "--public" in get_cli_error(capsys, "publish", checkpoint, "hf://lab/agent", *options)
    assert not hub.repositories["lab/agent"].files
    assert not hub.large_files


def test_publish_again_deletes_files_that_new_checkpoint_lacks(hub, checkpoint, capsys):
    get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent", "--public")
    (checkpoint / "predictors.safetensors").unlink()
    result = get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent", "--public")
    assert not hub.repositories["lab/agent"].private
    assert sorted(hub.repositories["lab/agent"].files) == result["files"]
    assert "predictors.safetensors" not in result["files"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["lab/agent"], "neither hf://"),
        (["hf://agent"], "not of the form"),
        (["hf://me:secret@lab/agent"], "credentials"),
        (["hf://lab/agent@v1"], "main branch"),
        (["hf://lab/agent", "--licence=backbne=MIT"], "Did you mean 'backbone'"),
        (["hf://lab/agent", "--licence=MIT"], "NAME=LICENCE"),
        (["models:/agent/3"], "numbers the versions"),
        (["models:/agent@latest"], "reserves"),
        (["models:/agent", "--public"], "only to the hub"),
        (["models:/agent"], "Set MLFLOW_REGISTRY_URI"),
    ],
)
def test_publish_with_invalid_arguments_makes_no_request(
    hub, checkpoint, capsys, arguments, expected_message
):
    assert expected_message in get_cli_error(capsys, "publish", checkpoint, *arguments)
    assert not hub.request_paths


def test_rejected_token_and_missing_checkpoint_are_input_errors(hub, checkpoint, capsys, monkeypatch):
    hub.repositories["lab/other"] = Repository(False)
    hub.repositories["lab/other"].add_commit({"tokenizer.json": b"{}"})
    assert "has no prospect.json" in get_cli_error(capsys, "serve", "hf://lab/other")
    assert "status 404" in get_cli_error(capsys, "playback", "hf://lab/missing", checkpoint)
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    assert "hf auth login" in get_cli_error(capsys, "publish", checkpoint, "hf://lab/agent")


def test_corrupt_download_is_rejected(hub, checkpoint, capsys):
    get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent")
    hub.repositories["lab/agent"].files["policy.safetensors"] += b" "
    with pytest.raises(InputError, match=r"policy\.safetensors is corrupt"):
        load_agent("hf://lab/agent")


@pytest.mark.parametrize("name", ["trian2", "rnus/train2"])
def test_mistyped_stage_or_path_makes_no_request(hub, tmp_path, name):
    recipe = {"stages": {"score": {"kind": "eval", "episodes": "unseen", "checkpoint": name}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    expected_message = f"write hf://{name}" if "/" in name else name
    with pytest.raises(InputError, match=expected_message):
        run_recipe(tmp_path / "recipe.yaml", tmp_path / "root")
    with pytest.raises(InputError, match=expected_message):
        load_agent(name)
    assert not hub.request_paths


def test_root_keeps_pinned_copy_after_branch_moves(hub, checkpoint, capsys, tmp_path):
    root = tmp_path / "root"
    first_reference = get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent")["reference"]
    revisions = HubRevisions(root)
    expected_card = (revisions.locate_checkpoint("hf://lab/agent") / "prospect.json").read_bytes()
    assert not root.exists()
    revisions.save_pins()
    assert revisions.locate_checkpoint("hf://lab/agent").is_relative_to(root)
    assert json.loads((root / "revisions.json").read_text()) == {"hf://lab/agent": first_reference}

    edit_model(checkpoint, keyframes=1)
    get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent")
    assert (locate_checkpoint("hf://lab/agent") / "prospect.json").read_bytes() != expected_card
    shutil.rmtree(tmp_path / "hub-cache")
    hub.request_paths.clear()
    directory = HubRevisions(root).locate_checkpoint("hf://lab/agent")
    assert (directory / "prospect.json").read_bytes() == expected_card
    assert not hub.request_paths

    shutil.rmtree(directory)
    directory = HubRevisions(root).locate_checkpoint("hf://lab/agent")
    assert (directory / "prospect.json").read_bytes() == expected_card


@pytest.mark.integration
def test_eval_of_hub_checkpoint_equals_local_one(checkpoint, capsys, tmp_path, in_process_workers):
    get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent")
    options = [f"--{key}={path}" for key, path in EPISODE_FILES.items()]
    options += [f"--out={tmp_path / 'root'}", "max_steps=4", "simulator.backend=builtin", "simulators=1"]
    single = get_cli_json(capsys, "eval", "hf://lab/agent", *options)["outputs"]["eval"]
    parent = json.loads(Path(single, "manifest.json").read_text())["parent"]
    assert Path(parent).parent == tmp_path / "root/remote-checkpoints"

    several = get_cli_json(capsys, "eval", "hf://lab/agent", checkpoint, *options)["outputs"]["evals"]
    frame = load_results(several, format="pandas")
    poses = {name: str(rows["poses"].tolist()) for name, rows in frame.groupby("result")}
    assert poses.keys() == {"lab/agent", "checkpoint"}
    assert poses["lab/agent"] == poses["checkpoint"]
