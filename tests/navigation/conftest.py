import pytest

from navigation.simulators import Simulator
from prospect.embodiment import Camera, Embodiment
from tests.support import build_simulator_settings


@pytest.fixture(scope="session", params=["builtin", pytest.param("habitat", marks=pytest.mark.integration)])
def backend(request):
    return build_simulator_settings(request.param)


@pytest.fixture(scope="session")
def simulator(backend):
    """A simulator of each back end, with the camera of the reference frames."""
    with Simulator.start(backend, Embodiment(camera=Camera(width=320, height=240))) as simulator:
        yield simulator
