import pytest

from tests.support.inprocess import serving


@pytest.fixture
def store(database_url):
    """The application on each kind of database."""
    with serving(database_url) as api:
        yield api
