import pytest

from tests.launch.namespaces import NoNamespaces, two_hosts
from tests.launch.running import Commands


@pytest.fixture
def hosts():
    try:
        with two_hosts() as made:
            yield made
    except NoNamespaces as error:
        pytest.skip(str(error))


@pytest.fixture
def commands(tmp_path):
    started = Commands(tmp_path)
    yield started
    started.kill_all()
