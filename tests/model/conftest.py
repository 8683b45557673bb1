import pytest

from tests.model.tiny import TinyModel


@pytest.fixture(scope="session")
def tiny():
    return TinyModel()
