"""One evaluation of a topology optimisation on 100,000 hexahedra, against scikit-fem with PyAMG."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pyamg
import skfem
from skfem.helpers import ddot, eye, sym_grad, trace

from benchmarks.harness import Row, milliseconds, seconds
from benchmarks.recording import on_tapekit
from tapekit import fem
from tapekit.solvers import AMG

CELLS, TOLERANCE = (80, 50, 25), 1e-8


@skfem.BilinearForm
def stiffness(u, v, w):
    strain = sym_grad(u)
    return w.E * ddot(0.77 * strain + 0.58 * eye(trace(strain), 3), sym_grad(v))


class Cantilever:
    def __init__(self, cells):
        mesh = skfem.MeshHex.init_tensor(*(np.arange(n + 1.0) for n in cells))
        self.V = V = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementHex1()), intorder=2)
        self.Q, self.fixed = V.with_element(skfem.ElementHex0()), V.get_dofs(lambda x: x[0] == 0)
        self.load = V.zeros()
        self.load[V.get_dofs(lambda x: x[0] == cells[0]).all("u^3")] = -1e-3
        self.densities = 0.6 + 0.1 * np.sin(np.arange(self.Q.N))

    def taped(self, densities):
        K = fem.assemble(stiffness, self.V, E=fem.interpolate(self.Q, 1e-3 + densities**3))
        return self.load @ fem.solve(K, self.load, D=self.fixed, solver=AMG(rtol=TOLERANCE))

    def plain(self, densities):
        K = stiffness.assemble(self.V, E=self.Q.interpolate(1e-3 + densities**3))
        K, b, _, free = skfem.condense(K, self.load, D=self.fixed)
        along, (x, y, z) = np.eye(3)[np.arange(self.V.N) % 3].T, self.V.doflocs
        turns = [
            along[i] * q - along[j] * p for i, j, p, q in ((0, 1, x, y), (1, 2, y, z), (2, 0, z, x))
        ]
        modes = np.column_stack([*along, *turns])[free]
        cycle = pyamg.smoothed_aggregation_solver(K.tobsr((3, 3)), modes)
        return b @ cycle.solve(b, tol=TOLERANCE, accel="cg")


def taped(cells):
    model, values = Cantilever(cells), []
    f = on_tapekit(model.taped, np.full(model.Q.N, 0.5))
    f.derivative()
    time = seconds(lambda: (values.append(f(model.densities)), f.derivative()))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return *values, time, peak * (1 if sys.platform == "darwin" else 1024)


def plain(cells):
    model, values = Cantilever(cells), []
    time = seconds(lambda: values.append(model.plain(model.densities)))
    return *values, time


def alone(function, cells):
    """In a process of its own, so that the peak is that of this work."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, cells).result()


def rows(cells=CELLS):
    (value, ours, peak), (expected, theirs) = alone(taped, cells), alone(plain, cells)
    np.testing.assert_allclose(value, expected, rtol=1e-6)
    work = f"topology optimisation on {np.prod(cells):,} hexahedra"
    detail = milliseconds(tapekit=ours, plain=theirs)
    yield Row(
        f"{work}: replay and gradient", ours / theirs, "× scikit-fem with PyAMG", 1, detail=detail
    )
    yield Row(f"{work}: peak memory of the process", peak / 1e9, "GB", 4)
