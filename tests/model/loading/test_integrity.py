"""Every way of loading a checkpoint verifies its files."""

import hashlib
import json
import shutil

import pytest

from model.agent import Agent
from model.card import Card
from model.loading.checkpoint import Checkpoint
from model.quantise import load_quantised
from pipelines.cli import main
from prospect.errors import InputError
from tests.support import DATA

DATA_FILES = "policy.safetensors", "spatial.safetensors", "predictors.safetensors", "tokenizer.json"
LOADERS = {
    "agent": Agent.load,
    "quantised": lambda directory: load_quantised(directory, 8),
    "training": lambda directory: Checkpoint.open(directory).load_predictors(),
}


def corrupt_file(path):
    """Zero up to 4,096 bytes at the end of the file, which keeps its size and its header."""
    content = path.read_bytes()
    byte_count = min(4096, len(content) // 4)
    assert any(content[-byte_count:])
    path.write_bytes(content[:-byte_count] + bytes(byte_count))


@pytest.fixture
def exported_checkpoint(tiny, tmp_path):
    """A copy of a checkpoint without a manifest, as `export_every` writes it."""
    tiny.save_checkpoint(tmp_path / "export")
    return shutil.copytree(tmp_path / "export", tmp_path / "copy")


@pytest.fixture
def released_checkpoint(tmp_path):
    """A checkpoint of release 0.3.1, whose checksums are only in its manifest."""
    directory = shutil.copytree(DATA / "training-0.3.1/checkpoint", tmp_path / "released")
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in directory.iterdir()}
    manifest = {"product": "checkpoint", "fingerprint": "0", "source": None, "made_from": {}, "result": {}}
    (directory / "manifest.json").write_text(json.dumps(manifest | {"files": checksums, "seconds": 1}))
    return directory


@pytest.fixture(params=["exported_checkpoint", "released_checkpoint"])
def checkpoint(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("file_name", DATA_FILES)
def test_load_with_corrupt_file_names_file(checkpoint, file_name, loader):
    corrupt_file(checkpoint / file_name)
    with pytest.raises(InputError, match=f"{checkpoint / file_name} is corrupt"):
        LOADERS[loader](checkpoint)


@pytest.mark.parametrize("options", [[], ["--bits=4"]])
def test_serve_with_corrupt_weights_exits_before_ready(checkpoint, tmp_path, capsys, monkeypatch, options):
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: pytest.fail("The server started."))
    corrupt_file(checkpoint / "policy.safetensors")
    arguments = ["serve", str(checkpoint), "--port=0", f"--token-file={tmp_path / 'token'}", *options]
    assert main(arguments) == 2
    assert "policy.safetensors is corrupt" in capsys.readouterr().err


def test_load_with_file_of_another_checkpoint_names_file(exported_checkpoint, tiny, tmp_path):
    tiny.save_checkpoint(
        tmp_path / "other", lambda tensors: {name: tensor + 1 for name, tensor in tensors.items()}
    )
    shutil.copy(tmp_path / "other/spatial.safetensors", exported_checkpoint)
    with pytest.raises(InputError, match=r"spatial\.safetensors is corrupt"):
        Agent.load(exported_checkpoint)


def test_load_with_added_file_edited_card_and_no_predictors_succeeds(checkpoint):
    (checkpoint / "README.md").write_text("Notes")
    (checkpoint / "predictors.safetensors").unlink()
    card = json.loads((checkpoint / "prospect.json").read_text())
    card["model"]["window"] = 3
    (checkpoint / "prospect.json").write_text(json.dumps(card))
    assert Agent.load(checkpoint).prompt_builder.config.window == 3


def test_load_without_checksums_names_invalid_tokenizer(released_checkpoint):
    (released_checkpoint / "manifest.json").unlink()
    corrupt_file(released_checkpoint / "tokenizer.json")
    with pytest.raises(InputError, match=r"tokenizer\.json is not a valid tokenizer"):
        Agent.load(released_checkpoint)


def test_repeated_load_hashes_each_file_once(checkpoint, monkeypatch):
    hashed_paths = []
    file_digest = hashlib.file_digest

    def record_digest(file, algorithm):
        hashed_paths.append(str(file.name))
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    for load in LOADERS.values():
        load(checkpoint)
    assert sorted(hashed_paths) == sorted(str(checkpoint / name) for name in DATA_FILES)


def test_card_read_excludes_checksums(exported_checkpoint):
    card = Card.read(exported_checkpoint)
    assert card == Card.from_model(card.model, card.embodiment)
