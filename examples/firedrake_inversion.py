"""Finds a conductivity that NumPy parameterises from a few noisy temperatures, with Firedrake."""

import firedrake as fd
import firedrake.adjoint
import numpy as np
from firedrake import dx, grad, inner

import tapekit as tk

mesh = fd.UnitSquareMesh(24, 24)
V = fd.FunctionSpace(mesh, "CG", 1)
w, v = fd.TrialFunction(V), fd.TestFunction(V)
x, y = (tk.array(fd.Function(V).interpolate(axis)).value for axis in fd.SpatialCoordinate(mesh))
sensors = [(a, b) for a in np.linspace(0.125, 0.875, 4) for b in np.linspace(0.125, 0.875, 4)]
points = fd.FunctionSpace(fd.VertexOnlyMesh(mesh, sensors), "DG", 0)


def readings(p):
    """A background, a slope and an inclusion give the logarithm of the conductivity."""
    log_k = p[0] + p[1] * (x - 0.5) + p[2] * np.exp(-20 * ((x - 0.4) ** 2 + (y - 0.7) ** 2))
    k, u = tk.from_array(np.exp(log_k), fd.Function(V)), fd.Function(V)
    fd.solve(
        k * inner(grad(w), grad(v)) * dx == 20 * v * dx, u, fd.DirichletBC(V, 0, "on_boundary")
    )
    return tk.array(fd.Function(points).interpolate(u))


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
