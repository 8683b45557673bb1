import shutil
import threading

import pytest
from huggingface_hub import constants

from tests.pipelines.publish.hub_server import TOKEN, HubServer
from tests.support import DATA


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Points the hub's client, in this process and its children, at a loopback server and empty caches."""
    with HubServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        variables = {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": tmp_path / "hub-home",
            "HF_HUB_CACHE": tmp_path / "hub-cache",
            "HF_HUB_DISABLE_XET": "1",
            "PROSPECT_SCRATCH": tmp_path / "scratch",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("MLFLOW_REGISTRY_URI", raising=False)
        import_time_values = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(variables["HF_HUB_CACHE"]),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in import_time_values.items():
            monkeypatch.setattr(constants, name, value)
        yield server
        server.shutdown()


@pytest.fixture
def checkpoint(tmp_path):
    """A copy of the checkpoint that an early release stored, which has no checksums."""
    return shutil.copytree(DATA / "checkpoint", tmp_path / "checkpoint")


@pytest.fixture
def registry(monkeypatch, tmp_path):
    """The path of a SQLite registry that does not exist yet. The working directory is empty."""
    database = tmp_path / "registry" / "mlflow.db"
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{database}")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return database
