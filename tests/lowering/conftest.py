import pytest
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="module", autouse=True)
def _one_library_thread():
    """On so few rows, the libraries' threads only wait for each other, and crawl when the cores are shared."""
    with threadpool_limits(1):
        yield
