import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile thousands of programs that run for microseconds."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
