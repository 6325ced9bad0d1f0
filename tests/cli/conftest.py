import pytest

pytest.register_assert_rewrite("harness")

from harness import usable_devices  # noqa: E402
from served_models import serve, write_agent_model  # noqa: E402
from tiny_models import random_weights, scripted_weights, write_model  # noqa: E402


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", usable_devices())


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "random.gguf", random_weights())


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "scripted.gguf", scripted_weights(), context=1 << 20)


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return write_agent_model(tmp_path_factory.mktemp("models") / "agent.gguf")


@pytest.fixture(scope="session")
def agent_server(agent_model):
    with serve("-m", agent_model, "-c", 4096) as server:
        yield server
