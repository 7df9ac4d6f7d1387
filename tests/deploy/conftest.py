import pytest


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """A model cache volume that starts empty, so the first backend downloads into it."""
    return {"/cache": tmp_path_factory.mktemp("cache")}
