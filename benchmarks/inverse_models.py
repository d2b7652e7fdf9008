"""Inverse problems and a design problem, which count the work that an optimiser asks of them."""

from collections import Counter
from warnings import catch_warnings

import numpy as np
import skfem
from scipy.optimize import LinearConstraint
from scipy.spatial import KDTree
from skfem.helpers import ddot, dot, eye, grad, sym_grad, trace
from skfem.models import laplace, mass

import tapekit as tk
from tapekit import fem

QUIET = {"disp": False}


def counting(output, control):
    """A functional, and how often it has replayed and has swept tangents."""
    counts = Counter()
    functional = tk.ReducedFunctional(
        output,
        tk.Control(control),
        eval_cb_pre=lambda m: counts.update(["solves"]),
        tlm_cb_pre=lambda m: counts.update(["actions"]),
    )
    return functional, counts


@skfem.BilinearForm
def conduction(u, v, w):
    return np.exp(w.m) * dot(grad(u), grad(v))


class Aquifer:
    """A log conductivity on n × n nodes, from 100 noisy heads, under a bi-Laplacian prior."""

    noise = 0.005

    def __init__(self, n):
        points = np.linspace(0, 1, n)
        self.V = V = skfem.Basis(skfem.MeshTri.init_tensor(points, points), skfem.ElementTriP1())
        self.M = mass.assemble(V)
        self.A = 0.1 * laplace.assemble(V) + 0.5 * self.M
        rng, (x, y) = np.random.default_rng(0), V.doflocs
        self.probes = V.probes(rng.uniform(0.05, 0.95, (2, 100))).tocsr()
        self.ends = V.get_dofs(lambda x: (x[1] == 0) | (x[1] == 1))
        self.truth = np.sin(2 * np.pi * x) * np.sin(np.pi * y) + x * y
        self.data = self.heads(self.truth) + self.noise * rng.standard_normal(100)

    def heads(self, m):
        V = self.V
        K = fem.assemble(conduction, V, m=fem.interpolate(V, m))
        return self.probes @ fem.solve(K, V.zeros(), x=V.doflocs[1].copy(), D=self.ends)

    def residuals(self):
        with tk.push_tape():
            m = tk.array(self.V.zeros())
            return counting((self.heads(m) - self.data) / self.noise, m)


@skfem.BilinearForm
def stiffness(u, v, w):
    strain = sym_grad(u)
    return w.E * ddot(0.77 * strain + 0.58 * eye(trace(strain), 3), sym_grad(v))


def cantilever(cells, share=0.3):
    """The compliance of a beam with filtered densities, its counts, and its volume constraint."""
    mesh = skfem.MeshHex.init_tensor(*(np.arange(n + 1.0) for n in cells))
    V = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementHex1()), intorder=2)
    Q, fixed, load = V.with_element(skfem.ElementHex0()), V.get_dofs(lambda x: x[0] == 0), V.zeros()
    load[V.nodal_dofs[2, (mesh.p[0] == cells[0]) & (mesh.p[2] == 0)]] = -1.0
    centres = KDTree(mesh.p[:, mesh.t].mean(axis=1).T)
    weights = centres.sparse_distance_matrix(centres, 1.5, output_type="coo_matrix")
    weights.data = 1.5 - weights.data
    weights = weights.multiply(1 / weights.sum(axis=1)).tocsr()
    with tk.push_tape():
        densities = tk.array(np.full(Q.N, share))
        K = fem.assemble(stiffness, V, E=fem.interpolate(Q, 1e-4 + (weights @ densities) ** 3))
        compliance, counts = counting(load @ fem.solve(K, load, D=fixed), densities)
    return compliance, counts, LinearConstraint(weights.T @ np.ones(Q.N) / Q.N, ub=share)


def solves_for_a_design(cells):
    """Those of the default method and of MMA, to come within 1% of the default's final design."""
    f, _, volume = cantilever(cells)
    limits = {"bounds": [0, 1], "constraints": volume, "tol": 1e-3, "options": QUIET}
    goal = 1.01 * f(tk.minimize(f, **limits))

    def solves(method):
        (f, counts, _), reached = cantilever(cells), []

        def watch(intermediate_result):
            if (
                intermediate_result.fun <= goal
                and volume.A @ intermediate_result.x < 1.001 * volume.ub
            ):
                reached.append(counts["solves"])
                raise StopIteration

        with catch_warnings(action="ignore"):  # The point at which it is stopped may be infeasible.
            tk.minimize(f, method, callback=watch, **limits)
        return reached[0]

    return solves("L-BFGS-B"), solves("MMA")
