import pytest
import torch

from shardwise import ConfigError
from shardwise.kernels import native


@pytest.fixture(params=[*native.INSTRUCTION_SETS, "torch"])
def kernels(request, monkeypatch):
    """Runs a test with every instruction set that this processor has, and with the twins."""
    monkeypatch.setenv("SHARDWISE_KERNELS", request.param)
    native.library.cache_clear()
    try:
        native.library()
    except ConfigError as error:
        pytest.skip(str(error))
    else:
        torch.manual_seed(0)
        yield request.param
    finally:
        native.library.cache_clear()


@pytest.fixture
def threads():
    """Starts a test on one thread, and gives it the function that changes their number."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield torch.set_num_threads
    torch.set_num_threads(before)
