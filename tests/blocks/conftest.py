import pytest

from tests.service.conftest import certificates, start, tiny_folder  # noqa: F401


@pytest.fixture(autouse=True)
def no_errors_are_logged(caplog):
    yield
    assert not [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"]
