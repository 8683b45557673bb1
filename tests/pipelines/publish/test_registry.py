"""Publishing to and loading from a real MLflow model registry on SQLite, directly and through a server."""

from pathlib import Path

import pytest

from model.card import Card
from pipelines.api import InputError, load_agent
from pipelines.core.checkpoints import locate_checkpoint
from pipelines.core.weights import HubRevisions
from tests.cluster.services import BIN_DIRECTORY, Server, find_free_port, is_responding, wait_until
from tests.pipelines.eval.scripted import get_cli_json
from tests.pipelines.publish.helpers import edit_model


def test_load_from_missing_database_does_not_create_it(registry):
    with pytest.raises(InputError, match="does not exist"):
        load_agent("models:/agent/1")
    assert not registry.parent.exists()


@pytest.mark.integration
def test_registry_resolves_versions_and_aliases_and_root_pins_them(
    registry, checkpoint, capsys, tmp_path, monkeypatch
):
    from mlflow import MlflowClient

    edit_model(checkpoint, keyframes=1)
    first = get_cli_json(capsys, "publish", checkpoint, "models:/agent@champion")
    assert first["reference"] == "models:/agent/1"
    revisions = HubRevisions(tmp_path / "root")
    revisions.locate_checkpoint("models:/agent@champion")
    revisions.save_pins()
    edit_model(checkpoint, keyframes=2)
    second = get_cli_json(capsys, "publish", checkpoint, "models:/agent@champion")
    assert second["reference"] == "models:/agent/2"

    for selector, expected_keyframes in {"/1": 1, "/2": 2, "/latest": 2, "@champion": 2, "": 2}.items():
        assert Card.read(locate_checkpoint(f"models:/agent{selector}")).model.keyframes == expected_keyframes
    assert load_agent("models:/agent/1", device="cpu").prompt_builder.config.keyframes == 1
    for reference in "models:/agent/3", "models:/agent@missing", "models:/missing":
        with pytest.raises(InputError, match="not found"):
            load_agent(reference)

    uri = f"sqlite:///{registry}"
    version = MlflowClient(uri, uri).get_model_version("agent", "1")
    assert version.description == first["model_card"]
    assert version.tags["licence.unrecorded"] == "unknown"
    stored_files = (registry.parent / "prospect-models" / version.run_id).rglob("*.*")
    assert sorted(path.name for path in stored_files) == first["files"]
    assert not list(Path.cwd().iterdir())

    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    pinned_directory = HubRevisions(tmp_path / "root").locate_checkpoint("models:/agent@champion")
    assert Card.read(pinned_directory).model.keyframes == 1


@pytest.mark.long
def test_registry_server_proxies_checkpoint_files(checkpoint, capsys, tmp_path, monkeypatch):
    port = find_free_port()
    command = [BIN_DIRECTORY / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{tmp_path}/mlflow.db", f"--artifacts-destination={tmp_path}"]
    server = Server(command, tmp_path / "server.log", {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"http://127.0.0.1:{port}")
    monkeypatch.chdir(tmp_path)
    server.start()
    try:
        wait_until(lambda: is_responding(port, "/health"))
        result = get_cli_json(capsys, "publish", checkpoint, "models:/agent@champion")
        directory = locate_checkpoint("models:/agent@champion")
        with pytest.raises(InputError, match="not found"):
            locate_checkpoint("models:/agent/2")
    finally:
        server.kill_processes()
    assert result["reference"] == "models:/agent/1"
    assert (directory / "policy.safetensors").read_bytes() == (checkpoint / "policy.safetensors").read_bytes()
