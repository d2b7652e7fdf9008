from functools import partial

import numpy as np
import skfem
from checker import between, case
from skfem.helpers import ddot, dot, grad

from tapekit import fem

MESH = skfem.MeshTri()
V = skfem.Basis(MESH, skfem.ElementTriP1())
VECTORS = skfem.Basis(MESH, skfem.ElementVector(skfem.ElementTriP3()))
LOAD = np.cos(np.arange(VECTORS.N))
SIZES = {"skip": "0-d empty broadcast complex"}


def diffusion(v, w):
    return w.k**2 * dot(grad(w.k), grad(v))


def on_moved_mesh(k, shift):
    moved = skfem.Basis(skfem.MeshTri(MESH.p + shift, MESH.t), V.elem)
    return skfem.asm(diffusion, moved, k=k)


def stiffness(u, v, w):
    return w.k * ddot(grad(u), grad(v))


def of_many_pairs(assemble, k):
    """Its matrix is built from the coefficients of the form."""
    return assemble(stiffness, VECTORS, k=k[:, None] * np.ones(VECTORS.dx.shape)) @ LOAD


CASES = [
    case(
        partial(of_many_pairs, fem.assemble), (2,), plain=partial(of_many_pairs, skfem.asm), **SIZES
    ),
    case(
        lambda k, shift: fem.assemble(diffusion, V, k=k, points=MESH.p + shift),
        (4,),
        between(-0.1, 0.1, (2, 4)),
        plain=on_moved_mesh,
        **SIZES,
    ),
]
