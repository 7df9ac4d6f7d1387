import pytest

from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("tiny")))
