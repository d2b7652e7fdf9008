"""A pytest plugin that hands tapekit's classes to pyadjoint's own tests. `run` loads it."""

import pyadjoint

import tapekit as tk


def pytest_addoption(parser):
    parser.addoption("--tape", choices=["tapekit", "pyadjoint"], default="tapekit")


def pytest_load_initial_conftests(early_config):
    """pyadjoint's conftest.py takes the name `Tape` as it is imported."""
    pyadjoint.ReducedFunctional = tk.ReducedFunctional
    if early_config.known_args_namespace.tape == "tapekit":
        pyadjoint.Tape = pyadjoint.tape.Tape = tk.Tape


def pytest_runtest_call(item):
    """Guards against a run that tests pyadjoint alone."""
    is_ours = isinstance(pyadjoint.get_working_tape(), tk.Tape)
    assert is_ours == (item.config.getoption("tape") == "tapekit")
    assert getattr(item.module, "ReducedFunctional", tk.ReducedFunctional) is tk.ReducedFunctional
