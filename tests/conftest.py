import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from samediff import SameDiff

# Tests compare with exact references, so float32 products must not round to TF32.
jax.config.update("jax_default_matmul_precision", "highest")

_REPEATABLE = {
    "deadline": None,
    "derandomize": True,
    "database": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=4, **_REPEATABLE)
settings.register_profile("deep", max_examples=200, **_REPEATABLE)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="session")
def private_code_cache(tmp_path_factory):
    os.environ["SAMEDIFF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def sd():
    return SameDiff()
