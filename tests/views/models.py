"""The recordings that the tests of the views, and the pictures of the manual, look at."""

import numpy as np
import pyadjoint

import tapekit as tk
from benchmarks import workloads
from tapekit.scipy import sparse

AWKWARD = [
    "速度 δu",
    'say "hi"',
    "it's",
    "<b>bold</b>",
    "a:b",
    "port:12",
    "^control",
    "a/b",
    "100% = a*b & {c|d} @e",
    "back\\slash \\N",
    "two\nlines\0",
    "__proto__",
    "constructor",
    "toString",
    "length",
    "__root__",
    "Const",
    "ScalarSummary",
    "(twin)",
    "twin",
    "twin",
    "twin(2)",
    "",
    "long" * 5000,
]


def functional(model, point, name="m", steps=False):
    with tk.push_tape() as tape:
        m = tk.array(point, name=name)
        J = model(m, tape.timestepper) if steps else model(m)
    return tk.ReducedFunctional(J, tk.Control(m))


def wave(n=8, n_steps=500):
    return functional(*workloads.wave(n, n_steps), name="c", steps=True)


def poisson(n=8):
    """The example of the README."""
    G, load, data = workloads.grid_gradient(n), np.ones(n * n), np.full(n * n, 0.03)
    with tk.push_tape() as tape:
        m = tk.array(np.zeros(G.shape[0]), name="log_k")
        with tk.record_tape_block(name="poisson"):
            with tape.name_scope("assemble"):
                A = G.T @ sparse.diags_array(np.exp(m)) @ G
            with tape.name_scope("solve"):
                u = sparse.linalg.spsolve(A, load)
        with tape.name_scope("misfit"):
            J = 0.5 * np.sum((u - data) ** 2)
    return tk.ReducedFunctional(J, tk.Control(m))


def minimal_surface(refinements=2):
    import skfem
    from skfem.helpers import dot, grad

    V = skfem.Basis(skfem.MeshTri().refined(refinements), skfem.ElementTriP1())
    rim = V.get_dofs().flatten()

    @skfem.LinearForm
    def tension(v, w):
        return dot(grad(w.u), grad(v)) / np.sqrt(1 + dot(grad(w.u), grad(w.u)))

    @skfem.Functional
    def height(w):
        return w.u**2

    def model(g):
        def residual(u):
            r = tk.fem.assemble(tension, V, u=u)
            r[rim] = u[rim] - g
            return r

        return tk.fem.assemble(height, V, u=tk.solve_nonlinear(residual, V.zeros()))

    return functional(model, 0.3 * np.sin(4 * V.doflocs[0, rim]), name="rim")


def zero_gradients():
    """One block or control of each role."""
    with tk.push_tape():
        k, bias = tk.array(np.ones(3), name="k"), tk.array(0.5, name="bias")
        forgotten = tk.array(2.0, name="forgotten")
        u = np.exp(k)
        np.cos(u * forgotten)
        J = np.sum(u) + tk.stop_gradient(bias)
    return tk.ReducedFunctional(J, [tk.Control(k), tk.Control(bias), tk.Control(forgotten)])


class Cube(tk.Block):
    """A user's block, with all its rules right."""

    def recompute_component(self, inputs, block_variable, idx, prepared):
        return inputs[0] ** 3

    def evaluate_adj_component(self, inputs, adj_inputs, block_variable, idx, prepared=None):
        return 3 * inputs[0] ** 2 * adj_inputs[0]

    def evaluate_tlm_component(self, inputs, tlm_inputs, block_variable, idx, prepared=None):
        return 3 * inputs[0] ** 2 * tlm_inputs[0]

    def evaluate_hessian_component(self, inputs, hessian_inputs, adj_inputs, variable, *rest):
        x = inputs[0]
        return 3 * x**2 * hessian_inputs[0] + 6 * x * adj_inputs[0] * variable.tlm_value


def cube(x, kind=Cube, name=None):
    block = kind()
    if name is not None:
        block.tf_name = name
    block.add_dependency(x)
    with pyadjoint.stop_annotating():
        y = x**3
        y = tk.array(y) if isinstance(x, tk.Array) else type(x)(y)
    tk.get_working_tape().add_block(block)
    block.add_output(y.create_block_variable())
    return y


_CHAIN = """
for name in AWKWARD:
    with tape.name_scope(name):
        y = cube(y, name=name) * tk.array(1.0, name=name)
"""


def awkward():
    """Each name is that of a value, of a scope and of a block, all in one chain."""
    with tk.push_tape() as tape:
        y = x = tk.array(1.0)
        names = {"AWKWARD": AWKWARD, "tape": tape, "tk": tk, "y": y, "cube": cube}
        exec(_CHAIN, names)  # Without source, no loop lays the names over each other.
        y = names["y"]
    return tk.ReducedFunctional(y, tk.Control(x))
