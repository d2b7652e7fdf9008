"""What stays on the old mesh, beside an assembly on moved points."""

import numpy as np
import pytest
import skfem
from numpy.testing import assert_allclose
from skfem.helpers import dot, grad
from skfem.models import laplace, unit_load
from solve_checks import recorded

import tapekit as tk
from tapekit import fem
from tapekit.errors import InputError, UnsupportedError

MESH = skfem.MeshTri().refined(1)
V = skfem.Basis(MESH, skfem.ElementTriP1())
EDGE = skfem.FacetBasis(MESH.with_boundaries({"top": lambda x: x[1] == 1}), V.elem, facets="top")
X, Y = MESH.p


def area(points):
    return fem.assemble(lambda w: 1.0, V, points=points)


USES = {
    # With the power of the mesh's size that each grows by.
    "load": (lambda u, **at: np.sum(fem.assemble(unit_load, V, **at)), 2),
    "matrix": (lambda u, **at: X @ (fem.assemble(lambda u, v, w: u * v, V, **at) @ X), 2),
    "taped": (lambda u, **at: fem.assemble(lambda w: w.u, V, u=u, **at), 2),
    "facets": (lambda u, **at: fem.assemble(lambda w: 1.0, EDGE, **at), 1),
    "project": (lambda u, **at: np.sum(fem.project(V, lambda x: x[0], **at)), 1),
    "derivative": (lambda u, **at: np.sum(fem.project(u, V, V, diff=0, **at)), -1),
    "interpolate": (lambda u, **at: np.sum(fem.interpolate(V, u, **at).grad), -1),
    "residual": (
        lambda u, **at: tk.solve_nonlinear(
            lambda c: c - fem.assemble(lambda w: w.u, V, u=u, **at), 0.0
        ),
        2,
    ),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("name", USES)
def test_a_use_without_points_is_refused_and_both_remedies_work(name, first):
    use, power = USES[name]

    def model(size, place):
        points, u = size * MESH.p, tk.array(X)
        at = {} if place is None else {"points": points if place == "new" else MESH.p}
        return use(u, **at) * area(points) if first else area(points) * use(u, **at)

    with pytest.raises(InputError, match=r"old_mesh\.py:\d+ has no points=.*old_mesh\.py:\d+"):
        recorded(lambda size: model(size, None), 1.0)
    for place, growth in ("new", 2 + power), ("old", 2):
        f = recorded(lambda size, place=place: model(size, place), 1.0)
        value = f(1.0)
        assert_allclose([f.derivative(), f(2.0)], [growth * value, 2**growth * value])


def test_a_load_from_before_the_recording():
    def compliance(size, load):
        return fem.solve(fem.assemble(laplace, V, points=size * MESH.p), load, D=V.get_dofs()).sum()

    with pytest.raises(InputError, match="from before the recording has no points="):
        recorded(lambda size, load=fem.assemble(unit_load, V): compliance(size, load), 1.0)  # noqa: B008
    load = fem.assemble(unit_load, V, points=MESH.p)
    assert recorded(lambda size: compliance(size, load), 1.0)(2.0) == pytest.approx(1 / 16)


BOTTOM, TOP = Y == 0, Y == 1


def by_a_plain_matrix(height):
    return fem.solve(fem.assemble(laplace, V), V.zeros(), x=height * TOP, D=BOTTOM | TOP)


def by_a_taped_matrix(height):
    K = fem.assemble(lambda u, v, w: (1 + height**2) * dot(grad(u), grad(v)), V)
    return fem.solve(*fem.enforce(K, V.zeros(), x=height * TOP, D=BOTTOM | TOP))


def by_a_residual(height):
    def residual(u):
        r = fem.assemble(lambda v, w: dot(grad(w.u), grad(v)), V, u=u)
        return np.where(BOTTOM | TOP, u - height * TOP, r)

    return tk.solve_nonlinear(residual, V.zeros())


def by_a_projection(height):
    return fem.project(V, lambda x: height * x[1])


@pytest.mark.parametrize(
    "extend", [by_a_plain_matrix, by_a_taped_matrix, by_a_residual, by_a_projection]
)
def test_the_points_may_come_from_the_old_mesh(extend):
    def model(height):
        return area(MESH.p + np.outer([0, 1], extend(height)))

    f = recorded(model, 0.0)
    assert_allclose([f.derivative(), f(0.5)], [1, 1.5])
    with pytest.raises(InputError, match="has no points="):
        recorded(lambda height: np.sum(fem.assemble(unit_load, V)) * model(height), 0.0)


def test_other_meshes_recordings_and_plain_points_are_free():
    other = skfem.Basis(MESH.scaled(3.0), V.elem)
    f = recorded(lambda size: area(size * MESH.p) + fem.assemble(lambda w: 1.0, other), 1.0)
    assert f(2.0) == pytest.approx(13)
    assert recorded(lambda c: c * (area(None) + area(2 * MESH.p)), 1.0)(2.0) == pytest.approx(10)


def test_the_old_mesh_may_be_named_for_any_element():
    plate = skfem.Basis(MESH, skfem.ElementTriMorley())
    assert fem.assemble(lambda w: 1.0, plate, points=MESH.p) == pytest.approx(1)


@pytest.mark.parametrize(
    ("old", "words"),
    [
        (V.global_coordinates(), r"is w\.x of the old mesh"),
        (np.array(V.global_coordinates()[1]), r"is w\.x\[1\] of the old mesh"),
        (V.mesh_parameters(), r"is w\.h of the old mesh"),
        (fem.interpolate(V, X).grad[0], "is a derivative on the old mesh"),
    ],
)
def test_arrays_of_the_old_mesh_in_a_form(old, words):
    def model(size, form, **keywords):
        return np.sum(fem.assemble(form, V, points=size * MESH.p, **keywords))

    with pytest.raises(UnsupportedError, match=words):
        recorded(lambda size: model(size, lambda w: old), 1.0)
    with pytest.raises(UnsupportedError, match=words):
        recorded(lambda size: model(size, lambda w: w.c, c=old), 1.0)
    f = recorded(lambda size: model(size, lambda w: w.c, c=tk.array(old)), 1.0)
    assert f(2.0) == pytest.approx(4 * np.sum(np.asarray(old) * V.dx))
