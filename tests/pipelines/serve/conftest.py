import pytest
import torch

from model.agent import Agent
from tests.pipelines.serve.robots import make_random_checkpoint, run_server


@pytest.fixture(scope="package", autouse=True)
def _use_one_thread():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A random checkpoint that never chooses STOP."""
    return make_random_checkpoint(tmp_path_factory.mktemp("endless"), stops=False)


@pytest.fixture(scope="session")
def stopping_checkpoint(tmp_path_factory):
    """A random checkpoint that chooses STOP within a few turns."""
    return make_random_checkpoint(tmp_path_factory.mktemp("stopping"), stops=True)


@pytest.fixture(scope="session")
def agent(checkpoint):
    return Agent.load(checkpoint)


@pytest.fixture(scope="session")
def stopping_agent(stopping_checkpoint):
    return Agent.load(stopping_checkpoint)


@pytest.fixture(scope="module")
def server(agent):
    with run_server(agent, max_sessions=64, max_upload_bytes=100_000, max_pixels=1_000_000) as server:
        yield server
