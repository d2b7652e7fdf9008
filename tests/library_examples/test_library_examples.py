"""The examples in NumPy's and SciPy's docstrings give the same numbers when their inputs are taped.

A refusal is an accepted outcome. A different result, or a crash of another kind, is not.
"""

import resource
import warnings
from collections import Counter

import numpy as np
import psutil
import pytest
from comparing_calls import compare

import tapekit as tk
from examples import calls_in, docstrings
from tapekit.arrays.registry import FUNCTIONS

MEMORY = 2 * 2**30
# For each module, the fewest calls whose values must be compared, and whose gradients must be too.
FLOORS = {
    "numpy": (1095, 785),
    "numpy.linalg": (155, 110),
    "numpy.fft": (25, 25),
    "numpy.polynomial.polynomial": (5, 5),
    "numpy.polynomial.hermite": (4, 4),
    "numpy.polynomial.laguerre": (5, 5),
    "scipy.fft": (45, 40),
    "scipy.fftpack": (35, 25),
    "scipy.integrate": (30, 20),
    "scipy.interpolate": (125, 110),
    "scipy.linalg": (255, 195),
    "scipy.ndimage": (45, 40),
    "scipy.optimize": (45, 30),
    "scipy.signal": (165, 120),
    "scipy.signal.windows": (80, 75),
    "scipy.sparse": (235, 190),
    "scipy.sparse.csgraph": (60, 45),
    "scipy.sparse.linalg": (145, 105),
    "scipy.spatial": (40, 40),
    "scipy.spatial.distance": (5, 5),
    "scipy.special": (300, 240),
    "scipy.stats": (490, 240),
}
# Differences are no oracle for steps that are finer than their own, nor for a loose iteration.
NO_DIFFERENCES = {"round", "around", "minres", "broyden1", "broyden2"}
# These are recorded by another method than SciPy's, and agree with it to its own error.
OTHER_METHODS = {"odeint", "integrate"}
NO_ORACLE = {
    ("numpy.linalg.inv", "cond"),  # That of a singular matrix is all rounding error.
    ("scipy.interpolate.insert", "insert"),  # It pads with memory as it found it.
    # Any vector is an eigenvector of the identity.
    ("scipy.sparse.linalg.eigs", "eigs"),
    ("scipy.sparse.linalg.eigsh", "eigsh"),
}
# They give memory as they found it, which may by chance be the same twice.
UNDEFINED = {"empty", "empty_like", "ndarray"}
# These test the type of an argument themselves, and raise their own error for a taped one.
REJECTING = {"milp", "nditer", "pdist", "quadratic_assignment", "spalde"}
REJECTING |= {"reverse_cuthill_mckee"}


@pytest.fixture(autouse=True)
def confined(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = np.random.default_rng  # Examples, and what they call, draw without a seed.
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: own(0 if seed is None else seed)
    )
    limits = resource.getrlimit(resource.RLIMIT_AS)
    cap = psutil.Process().memory_info().vms + MEMORY
    if limits[0] == resource.RLIM_INFINITY or cap < limits[0]:
        resource.setrlimit(resource.RLIMIT_AS, (cap, limits[1]))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


def outcome_of(call):
    if call.name in UNDEFINED:
        return "not run"
    try:
        # Differences also move the steps at which a solution without `t_eval` is given.
        has_free_steps = call.name == "solve_ivp" and "t_eval" not in call.kwargs
        with_gradient = not (call.name in NO_DIFFERENCES or has_free_steps)
        return compare(call, with_gradient, 1e-4 if call.name in OTHER_METHODS else 1e-7)
    except Exception as error:
        # NumPy wraps the error of a conversion in one of its own.
        if isinstance(error, tk.TapeError) or isinstance(error.__cause__, tk.TapeError):
            return "refused"
        if call.name in REJECTING and not isinstance(error, AssertionError):
            return "refused"
        raise


@pytest.mark.parametrize("module", FLOORS)
def test_examples(module, record_property):
    outcomes, failures = Counter(), []
    for source, docstring in docstrings(module).items():
        for call in calls_in(docstring):
            if (source, call.name) in NO_ORACLE:
                continue
            try:
                outcomes[outcome_of(call)] += 1
            except Exception as error:
                failures.append(f"{source}: {call.text}: {error!r}")
    record_property("outcomes", dict(outcomes))
    assert not failures, "\n".join(failures)
    values, gradients = FLOORS[module]
    assert outcomes["values"] + outcomes["gradients"] >= values, outcomes
    assert outcomes["gradients"] >= gradients, outcomes


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (lambda a: np.cumsum(a) + 1e-5, "Not equal"),
        (lambda a: np.cumsum(a)[None], "shape"),
        (lambda a: np.cumsum(a) + 0j, "complex128"),
        (lambda a: np.cumsum(a) + a - tk.stop_gradient(a), "gradient"),
    ],
)
def test_a_wrong_stand_in_is_found(wrong, words, monkeypatch):
    (call,) = calls_in(">>> np.nancumsum([1.0, 2.5])")
    assert compare(call) == "gradients"
    monkeypatch.setitem(FUNCTIONS, np.nancumsum, wrong)
    with pytest.raises(AssertionError, match=words):
        compare(call)


@pytest.mark.parametrize(
    "line", ["np.savetxt('a.txt', [1.0])", "import matplotlib.pyplot as plt; np.sin(1.0)"]
)
def test_what_reaches_outside_is_not_run(line, tmp_path):
    assert not calls_in(f">>> {line}")
    assert not list(tmp_path.iterdir())
