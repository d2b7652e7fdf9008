"""With nothing taped, an array from `tapekit.numpy` works where an ndarray does."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg

import tapekit as tk
import tapekit.numpy
from tapekit.errors import UnsupportedError


class Operator:
    __array_priority__ = 50

    def __rmul__(self, other):
        return 7 * other

    __radd__ = __rmatmul__ = __rpow__ = __gt__ = __rmul__


class Field(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, data):
        self.data = data

    def __array_ufunc__(self, ufunc, method, *inputs):
        return Field(ufunc(*(x.data if isinstance(x, Field) else x for x in inputs)))


class Vector:
    """It has a length, and no priority."""

    def __len__(self):
        return 2

    def __rmul__(self, factor):
        return 3 * factor


class Grid(np.ndarray): ...


class Library:
    def __getattr__(self, name):
        return pytest.importorskip(name)


def outcome(program, module, **more):
    matrix = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(8, 8)).tocsr()
    names = globals() | {"np": module, "numpy": np, "A": matrix, "lib": Library()}
    names |= {"b": module.linspace(1, 8, 8), **more}
    *statements, result = program.split("; ")
    exec("\n".join(statements), names)
    return eval(result, names)


@pytest.mark.parametrize(
    "program",
    [
        "scipy.sparse.linalg.splu(A.tocsc()).solve(b)",
        "scipy.sparse.linalg.factorized(A.tocsc())(b)",
        "scipy.sparse.linalg.spilu(A.tocsc()).solve(np.ones((8, 2)), trans='T')",
        "c = b + 9; scipy.linalg.lapack.dgtsv(b[1:], c, b[1:], b)[3] + b + c",
        "c = b + 9; scipy.linalg.blas.daxpy(b, c); c",
        "c = np.ones((1, 1)); scipy.linalg.blas.dgemm(2, c * 3, c * 4, c=c, overwrite_c=1); c",
        "x = np.zeros(8); lib.pyamg.relaxation.relaxation.gauss_seidel(A, x, b); x",
        "lib.pyamg.smoothed_aggregation_solver(A, np.ones(8), max_coarse=2).solve(b, b, 1e-14)",
        "numpy.from_dlpack(b)",
        "[lib.pickle.loads(lib.pickle.dumps(f))([1.0]) for f in (np.array, np.cumsum, np.copy)]",
        "s = lib.skfem; s.Basis(s.MeshQuad(), s.ElementQuad1()).probes(np.ones((2, 1)) / 3).data",
        "s = lib.skfem; s.Basis(s.MeshTri(), s.ElementTriP1()).project(np.ones((2, 3)))",
        "scipy.sparse.random_array((3, 4), density=0.5, rng=np.random.default_rng(0)).toarray()",
        "[b * Operator(), b + Operator(), b @ Operator(), b ** Operator(), b < Operator()]",
        "[(b * Field(2.0)).data, np.add(b, Field(2.0)).data]",
        "[type(x) is Grid for x in (b * b.view(Grid), np.add(b, b.view(Grid)))]",
        "(b * numpy.ma.masked_less(b, 3)).filled(-1)",
        "b[:4] = numpy.ma.masked_less(b[4:], 6); b[5] = None; b[6] = '2.5'; b",
        "[b == None, b != 'text']",
        "c = b[2:]; c += 1; c[0] *= b[7]; b[:2] /= 4; b",
        "c = np.ones(2, 'f') * 2; c += np.ones(2); [c.itemsize, (c * np.ones(2)).itemsize]",
    ],
)
def test_as_an_ndarray(program):
    np.testing.assert_allclose(outcome(program, tapekit.numpy), outcome(program, np), rtol=1e-11)


@pytest.mark.parametrize(
    ("program", "slope"),
    [
        ("(x * b * Operator()).sum()", 7 * 36),
        ("x * Vector()", 3),
        ("(x * b * Field(x)).data.sum()", 4 * 36),
        ("np.multiply(b, Field(x)).data.sum()", 36),
    ],
)
def test_an_operand_gets_its_turn_with_taped_values(program, slope):
    assert tk.grad(lambda x: outcome(program, tapekit.numpy, x=x))(2.0) == slope


def test_superlu_refuses_a_taped_value():
    with pytest.raises(UnsupportedError, match=r"SuperLU\.solve is compiled.*tapekit\.scipy"):
        tk.grad(lambda x: outcome("scipy.sparse.linalg.splu(A.tocsc()).solve(x * b)", np, x=x))(1.0)


def test_a_constant_that_was_read_while_recording_is_no_control():
    with tk.push_tape(), pytest.raises(tk.TapeError, match="used as a constant"):
        b = tapekit.numpy.ones(2)
        doubled = 2 * b
        control = tk.Control(b)
        tk.ReducedFunctional(np.sum(b * doubled), control)


def test_numba_compiles_a_function_that_uses_our_namespace():
    numba = pytest.importorskip("numba")
    ours = tapekit.numpy
    assert numba.njit(lambda u: ours.sum(u * u))(ours.ones(3)) == 3
    assert numba.njit(lambda u: tapekit.numpy.sum(u * u))(np.ones(3)) == 3


def test_buffers_of_mpi4py():
    pytest.importorskip("mpi4py")
    program = """if True:
        import tapekit as tk, tapekit.numpy as np
        from mpi4py.MPI import COMM_SELF as comm
        b = np.zeros((2, 2))
        comm.Allreduce(np.ones(2), b[1])
        comm.Sendrecv(tk.array([2.0, 3.0]), 0, recvbuf=b[0])
        print(b.tolist())
        try:
            tk.grad(lambda x: comm.Allreduce(x, b))(np.ones((2, 2)))
        except tk.TapeError as error:
            print(error)
    """
    command, root = [sys.executable, "-c", program], Path(tk.__file__).parents[1]
    output = subprocess.run(command, cwd=root, capture_output=True, check=True, text=True).stdout
    assert output.startswith("[[2.0, 3.0], [1.0, 1.0]]")
    assert "lose its derivative" in output


def test_editors_complete_the_names():
    jedi = import_module("jedi")  # IPython's
    project = jedi.Project(Path(tk.__file__).parents[1])
    environment = jedi.InterpreterEnvironment()
    text = "import tapekit.numpy as np\nnp."
    script = jedi.Script(text, project=project, environment=environment)
    names = {completion.name for completion in script.complete()}
    assert len(set(np.__all__) - names) < 10  # A later NumPy may have a few more.
