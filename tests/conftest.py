import hypothesis
import matplotlib
import pytest
from threadpoolctl import threadpool_limits

matplotlib.use("Agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """The matrices are small, and the test processes already fill the cores."""
    with threadpool_limits(1):
        yield
