import pytest
import ray

from tests.pipelines.commands import record_connections, run_in_process, run_prospect
from tests.pipelines.in_process import use_in_process_workers
from tests.pipelines.miniature_data import write_miniature_data


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """One real run, from a directory that has a `model.py` of its own, into a root with an awkward name."""
    directory = tmp_path_factory.mktemp("user")
    (directory / "model.py").write_text("raise RuntimeError('the wrong model was imported')")
    run = run_prospect(
        "run",
        "smoke",
        "simulator.backend=builtin",
        "--out",
        "mes expériences? 100%41/1",
        cwd=directory,
        watch=record_connections,
    )
    assert run.code == 0, run.stderr
    return run


@pytest.fixture(scope="session")
def root(smoke):
    return smoke.get_output("houses").parents[1]


@pytest.fixture
def in_process_workers():
    with use_in_process_workers():
        yield


@pytest.fixture(scope="session", autouse=True)
def _stop_ray():
    yield
    ray.shutdown()


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """A data directory, and the overrides that point the `paper` recipe at it."""
    data = tmp_path_factory.mktemp("lab") / "data"
    return data, write_miniature_data(data)


@pytest.fixture(scope="session")
def paper(lab):
    """The outputs of the `paper` recipe on that directory."""
    return run_in_process("run", "paper", *lab[1], out=lab[0].with_name("run"))
