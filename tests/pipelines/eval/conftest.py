import pytest

from model.card import Card
from model.loading.checkpoint import save_checkpoint
from navigation.simulators import Simulator, SimulatorSettings
from tests.model.tiny import TinyModel
from tests.pipelines.eval.scripted import EMBODIMENT, HOUSE


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """An untrained checkpoint, written without running a pipeline."""
    tiny = TinyModel()
    directory = tmp_path_factory.mktemp("tiny") / "tiny"
    card = Card(model=tiny.config, embodiment=EMBODIMENT, teachers="none")
    tensors = tiny.policy.state_dict(prefix="policy.") | tiny.teachers.spatial.state_dict(prefix="spatial.")
    save_checkpoint(directory, card, tiny.prompt_builder.tokenizer, tensors)
    return directory


@pytest.fixture(scope="package")
def simulator():
    with Simulator.start(SimulatorSettings(backend="builtin"), EMBODIMENT) as simulator:
        simulator.load(HOUSE)
        yield simulator
