import jax
import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture
def x64():
    """Only the tests that ask for it have double precision in JAX."""
    with jax.enable_x64(True):
        yield
