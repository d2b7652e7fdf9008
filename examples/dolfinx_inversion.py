"""Finds a conductivity that NumPy parameterises from a few noisy temperatures, with DOLFINx."""

import dolfinx
import dolfinx_adjoint as da
import numpy as np
from mpi4py import MPI
from ufl import TestFunction, TrialFunction, dx, grad, inner

import tapekit as tk

mesh = dolfinx.mesh.create_unit_square(MPI.COMM_WORLD, 24, 24)
V = dolfinx.fem.functionspace(mesh, ("Lagrange", 1))
k, u, w, v = da.Function(V, name="k"), da.Function(V, name="u"), TrialFunction(V), TestFunction(V)
edge = dolfinx.fem.locate_dofs_geometrical(V, lambda x: np.isclose(abs(x[:2] - 0.5), 0.5).any(0))
problem = da.LinearProblem(
    k * inner(grad(w), grad(v)) * dx,
    20 * v * dx,
    u=u,
    bcs=[dolfinx.fem.dirichletbc(0.0, edge, V)],
    petsc_options={"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"},
)


def coordinate(axis):
    function = da.Function(V)
    function.interpolate(lambda x: x[axis])
    return tk.array(function).value


x, y = coordinate(0), coordinate(1)
grid = np.linspace(0.125, 0.875, 4)
sensors = [np.argmin((x - a) ** 2 + (y - b) ** 2) for a in grid for b in grid]


def readings(p):
    """A background, a slope and an inclusion give the logarithm of the conductivity."""
    log_k = p[0] + p[1] * (x - 0.5) + p[2] * np.exp(-20 * ((x - 0.4) ** 2 + (y - 0.7) ** 2))
    da.assign(tk.from_array(np.exp(log_k), k), k)
    problem.solve()
    return tk.array(u)[sensors]


truth, noise = np.array([0.3, -0.8, 1.0]), 0.005
with tk.stop_annotating():
    data = readings(truth).value + noise * np.random.default_rng(0).standard_normal(len(sensors))

with tk.push_tape():
    p = tk.array(np.zeros(3), name="p")
    residuals = (readings(p) - data) / noise
    J = 0.5 * np.sum(residuals**2) + 0.5 * np.sum(p**2)

with tk.stop_annotating():
    best = tk.minimize(tk.ReducedFunctional(J, tk.Control(p)), "Newton-CG")
    posterior = tk.laplace(tk.ReducedFunctional(residuals, tk.Control(p)), 1.0, rank=3)
    deviation = np.sqrt(posterior.variance())
if mesh.comm.rank == 0:
    for row in zip(best, deviation, truth):
        print("{:.3f} ± {:.3f}, and in truth {}".format(*row))
