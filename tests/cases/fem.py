import skfem
from checker import between, case
from skfem.helpers import dot, grad

from tapekit import fem

MESH = skfem.MeshTri()
V = skfem.Basis(MESH, skfem.ElementTriP1())
SIZES = {"skip": "0-d empty broadcast complex"}


def diffusion(v, w):
    return w.k**2 * dot(grad(w.k), grad(v))


def on_moved_mesh(k, shift):
    moved = skfem.Basis(skfem.MeshTri(MESH.p + shift, MESH.t), V.elem)
    return skfem.asm(diffusion, moved, k=k)


CASES = [
    case(
        lambda k, shift: fem.assemble(diffusion, V, k=k, points=MESH.p + shift),
        (4,),
        between(-0.1, 0.1, (2, 4)),
        plain=on_moved_mesh,
        **SIZES,
    ),
]
