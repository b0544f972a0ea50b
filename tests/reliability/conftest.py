import pytest

from tests.full_view import write_full_release


@pytest.fixture(scope="session")
def sound(tmp_path_factory):
    """A release to copy, never to change."""
    return write_full_release(tmp_path_factory.mktemp("sound"))
