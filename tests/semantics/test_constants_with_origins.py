"""A buffer that was filled from a control before the recording is still a constant, and cannot
hide that from a functional, whichever function reads it."""

import math

import numpy
import pytest
import scipy.sparse
import skfem

import tapekit as tk
import tapekit.numpy as np
import tapekit.skfem as tkfem
from tapekit import fem
from tapekit.errors import InputError
from tapekit.scipy import interpolate, ndimage, sparse

X = numpy.arange(4.0)
START = numpy.array([1.0, 1.7, 2.4, 3.3])
K = scipy.sparse.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(4, 4)).tocsr()
BASIS = skfem.Basis(skfem.MeshLine(X), skfem.ElementLineP1())


def assigned(m, *entries):
    A = sparse.lil_matrix((4, 4))
    for i, entry in enumerate(entries):
        A[i, i] = entry
    return A.tocsr() @ m


def with_diagonal(c, m):
    A = sparse.diags_array(m).tocsr()
    A.setdiag(c)
    return A @ m


def load(v, w):
    return w.k * v


def on_mesh(points, k):
    basis = tkfem.Basis(tkfem.MeshLine(points), tkfem.ElementLineP1())
    return tkfem.LinearForm(load).assemble(basis, k=k)


READERS = {
    "lstsq": lambda c, m: np.linalg.lstsq(np.diag(c), m)[0],
    "a squared length": lambda c, m: np.hypot(c, m) ** 2,
    "arange": lambda c, m: np.arange(c[0], 9)[0] * m,
    "vectorize": lambda c, m: np.vectorize(lambda a: a * a)(c) * m,
    "float": lambda c, m: math.exp(c[0]) * m,
    "tolist": lambda c, m: c.tolist()[0] * m,
    "SciPy's own": lambda c, m: scipy.sparse.csr_array(np.diag(c)) @ m,
    "a plain matrix": lambda c, m: assigned(m, c[0]),
    "a matrix that is taped later": lambda c, m: assigned(m, c[0], m[1]),
    "a taped matrix": lambda c, m: assigned(m, m[0], c[1]),
    "setdiag": with_diagonal,
    "triplets": lambda c, m: sparse.csr_array((c, (range(4), range(4)))) @ m,
    "an operator": lambda c, m: sparse.linalg.aslinearoperator(K).matvec(c) * m,
    "a fill of zero": lambda c, m: ndimage.correlate(m, X, mode="constant", cval=c[0] - c[0]),
    "knots": lambda c, m: interpolate.CubicSpline(c, m)(1.5),
    "a spline at taped points": lambda c, m: interpolate.CubicSpline(X, c)(m),
    "a spline's slope": lambda c, m: interpolate.CubicSpline(X, c).derivative()(1.3) * m,
    "a spline's integral": lambda c, m: interpolate.make_interp_spline(X, c).integrate(0, 1) * m,
    "interp1d": lambda c, m: interpolate.interp1d(X, c)(1.3) * m,
    "a grid": lambda c, m: interpolate.RegularGridInterpolator([X], c)(m[:1]),
    "a matrix's coefficient": lambda c, m: (
        fem.assemble(lambda u, v, w: w.k * u * v, BASIS, k=c) @ m
    ),
    "a load's coefficient": lambda c, m: fem.assemble(load, BASIS, k=c) * m,
    "two coefficients": lambda c, m: fem.assemble(lambda v, w: w.k * w.m * v, BASIS, k=c, m=m),
    "a form's closure": lambda c, m: fem.assemble(lambda v, w: c[0] * v, BASIS) * m,
    "a projection": lambda c, m: fem.project(BASIS, lambda x: c[0] * x[0]) * m,
    "a load": lambda c, m: fem.solve(K, c, D=[0]) * m,
    "boundary values": lambda c, m: fem.solve(K, m, x=c, D=[0]),
    "points=": lambda c, m: fem.assemble(load, BASIS, k=m, points=c[None]),
    "a mesh": on_mesh,
}


@pytest.mark.parametrize("name", READERS)
def test_a_buffer_that_was_filled_before_the_recording(name):
    def model(c, m):
        return np.sum(READERS[name](c, m)) + m @ m

    m, other, buffer = tk.array(START), tk.array(START), np.zeros(4)
    buffer[:] = m
    with tk.push_tape():
        J = model(buffer, m)
    with pytest.raises(InputError, match="before recording started"):
        tk.ReducedFunctional(J, tk.Control(m))

    # For another control it is a constant like any other.
    with tk.push_tape():
        J = model(buffer, other)
    steps = 1e-6 * numpy.eye(4)
    slopes = [float(model(START, START + h) - model(START, START - h)) / 2e-6 for h in steps]
    assert tk.compute_gradient(J, tk.Control(other)) == pytest.approx(slopes, rel=1e-6)


def test_it_may_be_printed_and_read_as_a_constant(capsys):
    m, buffer = tk.array(START), np.zeros(5)
    buffer[1:] = m
    with tk.push_tape():
        print("%.1f" % buffer[1], f"{buffer[2]:.1f}")  # noqa: UP031
        J = (float(buffer[0]) + float(buffer.value[1])) * (m @ m)
        float(buffer[1])
    assert tk.compute_gradient(J, tk.Control(m)) == pytest.approx(2 * START)
    assert capsys.readouterr().out == "1.0 1.7\n"
