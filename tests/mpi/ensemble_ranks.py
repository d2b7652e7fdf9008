"""Runs on every rank. Each check that passes prints its name."""

import sys

import numpy as np
import pyadjoint
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose
from own_types import Vector, plain, sine

import tapekit as tk
from tapekit.mpi import EnsembleFunctional

comm = MPI.COMM_WORLD
SOURCES = np.random.default_rng(0).uniform(0.5, 1.5, (5, 2, 3))
SHARE = SOURCES[:1] if comm.rank == 0 else SOURCES[1:]
POINT, DIRECTION = np.random.default_rng(1).uniform(-1, 1, (2, 2, 3))


def functional(sources, library=tk, tape=tk.Tape):
    with tk.push_tape(), tk.set_working_tape(tape()) as tape:
        m, s = tk.array(np.zeros((2, 3))), tk.AdjFloat(1.0)
        J = sum(np.sum(np.exp(m) - source * m) for source in sources) + len(sources) * (s - 2) ** 2
    return library.ReducedFunctional(J, [tk.Control(m), tk.Control(s)], tape=tape)


def assert_same_everywhere(values):
    sent = [plain(value).tobytes() for value in values]
    assert all(other == sent for other in comm.allgather(sent))


def assert_sums_all_sources(f):
    point, direction = [tk.array(POINT), tk.AdjFloat(3.0)], [tk.array(DIRECTION), tk.AdjFloat(1.0)]
    gradient = 5 * np.exp(POINT) - SOURCES.sum(0)
    results = [f(point), *f.hessian(direction), *f.derivative(), f.tlm(direction)]
    expected = [np.sum(np.exp(POINT) - SOURCES * POINT) + 5, 5 * np.exp(POINT) * DIRECTION, 10]
    expected += [gradient, 10, np.sum(gradient * DIRECTION) + 10]
    for result, value in zip(results, expected, strict=True):
        assert_allclose(plain(result), value, rtol=1e-13, atol=1e-13)
    assert_same_everywhere(results)
    return results


def uneven_shares():
    results = assert_sums_all_sources(EnsembleFunctional(functional(SHARE), comm))
    assert list(map(type, results[:3])) == [float, np.ndarray, tk.AdjFloat]


def a_tape_for_each_source():
    assert_sums_all_sources(EnsembleFunctional([functional([source]) for source in SHARE], comm))


def other_kinds_of_tape():
    local = functional(SHARE, pyadjoint, pyadjoint.Tape) if comm.rank else functional(SHARE)
    assert_sums_all_sources(EnsembleFunctional(local, comm))


def another_communicator():
    alone = EnsembleFunctional(functional(SOURCES), MPI.COMM_SELF)
    assert_sums_all_sources(alone)
    with pytest.raises(tk.TapeError):
        alone([np.zeros(7), 1.0] if comm.rank else [])


def own_types_and_weights():
    with tk.push_tape():
        v = Vector([0.0, 0.0])
        local = tk.ReducedFunctional(sine(v, "vector")[0], tk.Control(v, 4.0), scale=comm.rank + 1)
    f, x, weights = EnsembleFunctional(local, comm), np.array([0.3, 0.4]), Vector([1.0, 2.0])
    assert_allclose(f(Vector(x)).values, 3 * np.sin(x))
    assert_allclose(f.derivative(weights, apply_riesz=True).values, 0.75 * np.cos(x) * [1, 2])
    assert_allclose(f.hessian(Vector([1.0, 1.0])).values, -3 * np.sin(x) * [1, 2])


def weights_stay_at_their_point():
    f, direction = EnsembleFunctional(functional(SHARE), comm), [DIRECTION, 1.0]
    f.derivative(7.0)
    assert f.hessian(direction)[1] == 70
    f([POINT, 3.0])
    assert f.hessian(direction)[1] == 10


def a_result_that_enters_a_recording():
    f = EnsembleFunctional(functional(SHARE), comm)
    with tk.push_tape():
        m = tk.array(POINT)
        J = f([m, 3.0]) + np.sum(m)
    with pytest.raises(tk.TapeError, match="a result of a functional"):
        tk.compute_gradient(J, tk.Control(m))


def optimisers():
    f = EnsembleFunctional(functional(SHARE), comm)
    assert tk.taylor_test(f, [POINT, 1.0], [DIRECTION, 1.0]) == pytest.approx(2, abs=0.05)
    for method in "L-BFGS-B", "Newton-CG":
        f([POINT, 1.0])
        with tk.set_working_tape(tk.Tape()):
            m, s = pyadjoint.minimize(f, method, tol=1e-12)
        assert_allclose(m.value, np.log(SOURCES.mean(0)), atol=1e-5)
        assert s == pytest.approx(2, abs=1e-5)
        assert_same_everywhere([m, s])


def tapekits_own_optimiser():
    f = EnsembleFunctional(functional(SHARE), comm)
    for method in "L-BFGS-B", "Newton-CG":
        f([POINT, 1.0])
        m, s = tk.minimize(f, method, options={"disp": False})
        assert_allclose(plain(m), np.log(SOURCES.mean(0)), atol=1e-5)
        assert_same_everywhere([m, s])


def a_rank_that_fails():
    with tk.push_tape():
        x = tk.AdjFloat(5.0)
        f = EnsembleFunctional(tk.ReducedFunctional(1 / (x - comm.rank), tk.Control(x)), comm)
    for rank in 0, 1:
        for call in (lambda rank=rank: f(float(rank))), f.derivative, lambda: f.hessian(1.0):
            with pytest.raises(ZeroDivisionError, match=f"raised on rank {rank}"):
                call()
    assert (f(2.0), f.derivative()) == (1.5, -1.25)


def an_exception_that_cannot_be_sent():
    class Private(Exception): ...

    def fail(values):
        raise Private("only here")

    local = functional(SHARE)
    if comm.rank:
        local.eval_cb_pre = fail
    with pytest.raises(tk.TapeError, match="Private: only here"):
        EnsembleFunctional(local, comm)([POINT, 1.0])


def ranks_that_disagree():
    f = EnsembleFunctional(functional(SHARE), comm)
    with pytest.raises(tk.TapeError, match="another point"):
        f([POINT[::-1] if comm.rank else POINT, 1.0])
    with pytest.raises(tk.TapeError, match="another point"):
        f.derivative()
    f([POINT * (1 + 1e-15 * comm.rank), 1.0])
    with pytest.raises(tk.TapeError, match="another direction"):
        f.tlm([DIRECTION, comm.rank])
    with pytest.raises(tk.TapeError, match=r"Rank 0 is in derivative\(\) and rank 1 in a call"):
        f([POINT, 1.0]) if comm.rank else f.derivative()
    assert_sums_all_sources(f)


def functionals_that_do_not_fit():
    with tk.push_tape():
        a = tk.array(np.ones(2 + comm.rank))
        b = tk.array(np.ones(2))
        by_size = tk.ReducedFunctional(np.sum(a), tk.Control(a))
        by_output = tk.ReducedFunctional(2 * b if comm.rank else np.sum(b), tk.Control(b))
    for bad, message in (by_size, "shapes of the controls"), ([], "no functional"), (1.0, "float"):
        with pytest.raises(tk.TapeError, match=message):
            EnsembleFunctional(bad if comm.rank else by_size, comm)
    with pytest.raises(tk.TapeError, match="shapes of the results"):
        EnsembleFunctional(by_output, comm)([1, 2])
    with pytest.raises(tk.TapeError, match="no functional of named parameters"):
        EnsembleFunctional(tk.trace(lambda p: p["a"], {"a": 1.0}), comm)


def an_uncaught_exception():
    f = EnsembleFunctional(functional(SHARE), comm)
    if comm.rank:
        raise OSError("the plot could not be saved")
    f.derivative()


for name in sys.argv[1:]:
    globals()[name]()
    sys.stdout.write(f"passed {name}\n")
    sys.stdout.flush()
