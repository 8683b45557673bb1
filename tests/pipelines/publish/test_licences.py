"""The licences in a published checkpoint's model card."""

import shutil

import pytest
from huggingface_hub import ModelCard

from pipelines.config.loader import load_recipe
from pipelines.core.outputs import Manifest, Output
from pipelines.core.weights import HubRevisions
from pipelines.data.training_data import EpisodeKey, SceneKey, TrainingData
from pipelines.publish.components import NO_LICENCE_NEEDED
from tests.pipelines.eval.scripted import get_cli_json
from tests.pipelines.publish.helpers import edit_model, get_licences
from tests.pipelines.publish.hub_server import Repository


def store_output(checkpoint, root, recipe, stage_name="train2"):
    """Copy `checkpoint` into `root` as the output of a stage of `recipe`, and return its directory."""
    directory = shutil.copytree(checkpoint, root / stage_name / ("0" * 12))
    manifest = Manifest(
        product="checkpoint",
        fingerprint=directory.name,
        source=None,
        made_from={},
        files={},
        result={},
        seconds=0,
        recipe=recipe.model_dump(mode="json", exclude_unset=True),
    )
    Output(directory, manifest).write_manifest()
    return directory


def preview_publication(capsys, checkpoint, *options):
    return get_cli_json(capsys, "publish", checkpoint, "hf://lab/agent", "--dry-run", *options)


def test_paper_checkpoint_lists_weights_and_datasets_of_both_trainings(hub, checkpoint, capsys, tmp_path):
    hub.repositories["lab/backbone"] = Repository(False)
    commit = hub.repositories["lab/backbone"].add_commit({"README.md": b"---\nlicense: apache-2.0\n---\n"})
    edit_model(
        checkpoint, backbone={"weights": f"lab/backbone@{commit}"}, spatial={"weights": "/d/cut3r.pth"}
    )
    scan = SceneKey(None, "17DRP5sb8fy")
    TrainingData.from_episodes([EpisodeKey.from_episode("go", scan, None)]).write(checkpoint)
    result = preview_publication(capsys, store_output(checkpoint, tmp_path, load_recipe("paper")).parent)

    licences = get_licences(result)
    assert licences["backbone"] == "apache-2.0"
    non_commercial = {name for name, licence in licences.items() if "non-commercial" in (licence or "")}
    assert non_commercial == {"spatial", "r2r", "rxr", "r2r_train", "rxr_train", "scanqa", "scans"}
    unknown = {name for name, licence in licences.items() if licence is None}
    assert unknown == {
        "checkpoint", "envdrop", "envdrop_train", "scalevln", "academic_videos", "youtube_videos", "mmc4",
    }  # fmt: skip
    assert result["model_card"].count("| **Unknown** |") == len(unknown)
    assert ModelCard(result["model_card"]).data.base_model == "lab/backbone"
    assert result["reference"] is None
    assert "lab/agent" not in hub.repositories


@pytest.mark.parametrize("subdirectory", ["", "best", "exports/step-10"])
def test_demo_checkpoint_has_no_third_party_content(hub, checkpoint, capsys, tmp_path, subdirectory):
    directory = store_output(checkpoint, tmp_path, load_recipe("demo"))
    shutil.copytree(checkpoint, directory / subdirectory, dirs_exist_ok=True)
    licences = get_licences(preview_publication(capsys, directory / subdirectory))
    assert licences == {"checkpoint": None} | dict.fromkeys(
        ["backbone", "spatial", "houses"], NO_LICENCE_NEEDED
    )
    assert not hub.request_paths


def test_copied_checkpoint_reports_unknown_licences(checkpoint, capsys):
    spatial = {"weights": "/d/depth.pt", "encoder": "uninstalled.module:Encoder"}
    edit_model(checkpoint, backbone={"weights": "/missing/llava"}, spatial=spatial)
    licences = get_licences(preview_publication(capsys, checkpoint))
    assert licences == dict.fromkeys(["checkpoint", "backbone", "spatial", "unrecorded"])


def test_local_backbone_licence_is_read_from_its_model_card(checkpoint, capsys, tmp_path):
    (tmp_path / "README.md").write_text("---\nlicense: other\nlicense_name: research-only\n---\n# Backbone\n")
    edit_model(checkpoint, backbone={"weights": str(tmp_path)})
    assert get_licences(preview_publication(capsys, checkpoint))["backbone"] == "research-only"


def test_stated_licence_is_escaped_in_model_card(checkpoint, capsys):
    result = preview_publication(capsys, checkpoint, "--licence=unrecorded=<b>a</b> | [b](c)\n\x1b# d")
    assert r"| \<b\>a\</b\> \| \[b\](c) \# d |" in result["model_card"]


def test_fine_tuned_checkpoint_inherits_published_licences(checkpoint, capsys, tmp_path):
    edit_model(checkpoint, backbone={"weights": "/missing/llava"})
    options = ["--licence=checkpoint=MIT", "--licence=backbone=BSD", "--licence=unrecorded=CC0"]
    get_cli_json(capsys, "publish", checkpoint, "hf://lab/base", *options)
    revisions = HubRevisions(tmp_path)
    revisions.locate_checkpoint("hf://lab/base")
    revisions.save_pins()
    recipe = load_recipe("demo", ["stages.train1.checkpoint=hf://lab/base"])
    licences = get_licences(preview_publication(capsys, store_output(checkpoint, tmp_path, recipe)))
    assert licences == {
        "checkpoint": None,
        "parent": "MIT",
        "backbone": "BSD",
        "spatial": NO_LICENCE_NEEDED,
        "unrecorded": "CC0",
        "houses": NO_LICENCE_NEEDED,
    }
