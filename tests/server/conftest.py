import pytest

from tests.server.running import serving


@pytest.fixture(scope="session")
def toy(toy_gguf):
    with serving(toy_gguf, "--alias", "toy", "--ctx-size", "16384", "--heartbeat", "0.05") as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tiny_gguf):
    """Random weights, sampled freely."""
    with serving(tiny_gguf, "--temp", "1", "--ctx-size", "2048") as server:
        yield server
