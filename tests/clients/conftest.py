"""These tests need an environment of their own, which the script `run` builds."""

import gc
from importlib.util import find_spec

import pyadjoint
import pytest

collect_ignore_glob = [f"test_{name}*" for name in ("dolfinx", "firedrake") if not find_spec(name)]


@pytest.fixture(autouse=True)
def another_working_tape(pyadjoint_state):
    """Importing a client sets one, and it comes back after each `push_tape`."""
    pyadjoint.set_working_tape(pyadjoint.Tape())


@pytest.fixture(autouse=True)
def collected_in_step():
    """Solvers are freed collectively, so all ranks must collect their garbage at the same time."""
    gc.disable()
    yield
    gc.collect()
    gc.enable()
