"""Packages that nobody edited, through the import hook, against the same source without it."""

import importlib
import inspect
import itertools
import math
import subprocess
import sys
import textwrap
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tapekit as tk
from tapekit.errors import InputError, UnsupportedError

NAMES = (f"unedited{i}" for i in itertools.count())
HEAD = "import cmath, functools, math\nimport numpy as np\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a package of these modules, and gives its name."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def write(source, **modules):
        (folder := tmp_path / next(NAMES)).mkdir()
        for name, text in {"__init__": source, **modules}.items():
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return folder.name

    return write


def hooked(name):
    with tk.install_import_hook(name):
        return importlib.import_module(name)


def agrees(write, source, point=0.7, **modules):
    """`f` has the plain package's value, and its first two derivatives, also at another point."""
    plain = importlib.import_module(write(source, **modules)).f
    ours = hooked(write(source, **modules)).f
    assert ours(point) == pytest.approx(plain(point), rel=1e-13)
    with tk.push_tape():
        x = tk.array(point)
        f = tk.ReducedFunctional(ours(x), tk.Control(x))
    for at in (point, point + 0.05):
        low, middle, high = (plain(at + h) for h in (-1e-4, 0, 1e-4))
        assert float(f(at)) == pytest.approx(middle, rel=1e-13)
        assert float(f.derivative()) == pytest.approx((high - low) / 2e-4, rel=1e-6, abs=1e-6)
        curvature = (high - 2 * middle + low) / 1e-8
        assert float(f.hessian(1.0)) == pytest.approx(curvature, rel=1e-4, abs=1e-5)


def function(body, head=HEAD):
    return f"{head}\ndef f(x):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


OF_ONE = "acos asin asinh atan atanh cbrt cos cosh degrees erf erfc exp exp2 expm1 fabs gamma "
OF_ONE += "lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh"


@pytest.mark.parametrize(
    "expression",
    [
        *(f"math.{name}(x)" for name in OF_ONE.split()),
        "math.acosh(1 + x) + math.atan2(x, 2) + math.pow(2, x) + math.log(3, 1 + x)",
        "math.hypot(x) + math.hypot(x, 2, x) + math.dist([x, 1], (0, x * x))",
        "math.copysign(x, -1) * math.fmod(5 * x, 2) * math.remainder(5 * x, 2)",
        "math.ldexp(x, 3) * math.modf(3 * x)[0] + math.floor(x) + math.isfinite(x)",
        "math.fsum(x**n for n in range(4)) + math.prod([x, x])",
        "x if math.isclose(x, 0.72, abs_tol=0.1) else -x",
        "cmath.exp(1j * x).real + cmath.sqrt(-x).imag + cmath.phase(complex(1, x))",
        "abs(cmath.rect(x, x) + 1) + cmath.polar(x + 1j)[0] + complex(x, imag=x).imag",
        "float(x) ** 2 + float('1.5') + float(np.sum(x * np.ones(2, dtype=float)))",
        "np.float64(x) * np.float64([x, 1]).sum() + np.complex128(x).real",
        "sum(map(math.sin, map(float, (x * np.ones(2)).tolist())))",
        "(x * np.eye(2)).item(0) * (x * np.eye(2)).item(1, 1) * np.array([x]).item()",
        "np.linalg.norm([x, 2]) + np.exp((x, x))[1] + np.imag([1j * x])[0]",
        "np.linalg.solve([[x, 1], [0, 2]], [1, x])[0] + np.concatenate([[x], np.ones(2)]).sum()",
        "functools.reduce(math.hypot, [x, 1, x]) + functools.partial(math.pow, 2)(x)",
        "x * len(__import__('json').dumps({'a': [float(x - x)]}))",
        "np.vectorize(math.sin)(x * np.ones(2)).sum()",
    ],
)
def test_numbers(write, expression):
    agrees(write, function(f"return {expression}"))


@pytest.mark.parametrize(
    "test",
    [
        "type(x) is float and type(x) == float and type(x) in (int, float)",
        "not (type(x) is not float or type(x) != float or type(x) not in {float})",
        "type((x * np.ones(1))[0]) is np.float64 and type(x) is not np.ndarray",
        "type(x * np.ones(1)) is np.ndarray and type(np.arange(2)) == type(np.ones(1))",
        "{float: True}[type(x)] and type(np.ones(1)).__name__ == 'ndarray'",
        "type(sparse.diags(x * np.ones(2)).tocsr()) is sparse.csr_matrix",
        "type(sparse.csr_matrix(np.eye(2))) == sparse.csr_matrix",
        "isinstance(x, float) and isinstance(x * np.ones(1), np.ndarray)",
        "not hasattr(x, 'shape') and hasattr(x * np.ones(1), 'shape')",
        "type('New', (), {}).__module__ == __name__",
    ],
)
def test_types(write, test):
    head = f"{HEAD}from scipy import sparse"
    agrees(write, function(f"assert {test}\nreturn x**3", head))


@pytest.mark.parametrize(
    "body",
    [
        "return (x.value if hasattr(x, 'value') else x) ** 3",
        "return getattr(x * np.ones(2), 'value', x * np.ones(2)).sum() ** 3",
        "try:\n    x = x.value\nexcept AttributeError:\n    pass\nreturn x**3",
    ],
)
def test_a_test_for_a_quantity_does_not_leave_the_tape(write, body):
    agrees(write, function(body))


@pytest.mark.parametrize(
    "line",
    [
        "import numpy; zeros = numpy.zeros",
        "import numpy.linalg; zeros = numpy.zeros",
        "import os, numpy as np, sys; zeros = np.zeros",
        "from numpy import *",
        "from numpy import zeros",
        "from pylab import *",
        "import importlib; zeros = importlib.import_module('numpy').zeros",
        "from .other import zeros",
    ],
)
def test_spellings_of_an_import(write, line):
    source = function("u = zeros(2)\nu[0] = x**3\nreturn u.sum()", line)
    agrees(write, source, other="from numpy import zeros")


@pytest.mark.parametrize(
    "line",
    [
        "import scipy.sparse.linalg; sp = scipy.sparse; solve = sp.linalg.spsolve",
        "import scipy as s; s.__version__; sp = s.sparse; solve = s.sparse.linalg.spsolve",
        "import scipy.sparse as sp; from scipy.sparse.linalg import spsolve as solve",
        "import scipy.sparse as sp; from scipy.sparse.linalg.dsolve import spsolve as solve",
        "import scipy.sparse as sp; solve = sp.linalg.dsolve.spsolve",
        "from scipy import sparse as sp; import scipy.sparse._construct; solve = sp.linalg.spsolve",
    ],
)
def test_spellings_of_scipy(write, line):
    body = "return solve(sp.diags([x, 2 * x]).tocsc(), np.ones(2)).sum()"
    agrees(write, function(body, HEAD + line))


@pytest.mark.parametrize(
    "body",
    [
        "u = 2 * GIVEN\nu[0] = x**3\nreturn u.sum()",
        "u = scipy.linalg.hilbert(2)\nu += x**3\nreturn u.sum()",
        "u, w = np.polynomial.legendre.leggauss(2)\nu[0] = x**3\nreturn u @ w",
        "u, v = 2 * GIVEN, [{0: -GIVEN} for _ in 'a']\nu[0] = v[0][0][0] = x\nreturn u @ v[0][0]",
        "same = {0: GIVEN}[0]\nassert same is GIVEN\nreturn x**3",
        "return cached(x) + cached(x=x * x) * cached(2.0) + Field(x).cube(x)",
        "return np.asarray(Field(x * np.ones(2))).sum() * (np.ones(2) * Field(x * x)).sum()",
        "return np.sin(Field(np.ones(2))).sum() * x**3",
        "return Decorated(x).data ** 3",
        pytest.param(f"return x * ({' + '.join(['x'] * 900)}) / 900", id="a long sum"),
        "float = lambda value: value**3\nreturn float(x)",
        "return Derived(x).cube(x) + len(locals()) + len(memoryview(np.ones(3)))",
    ],
)
def test_habits(write, body):
    head = """
        "The docstring stays."
        from __future__ import annotations
        import functools, numpy as np, scipy.linalg
        GIVEN = __import__("numpy").ones(2).view(__import__("numpy").ndarray)

        @functools.lru_cache
        def cached(x: float(1)): return x**3

        assert __doc__ and cached.__wrapped__.__annotations__ == {"x": "float(1)"}

        class Field:
            def __init__(self, data): self.data = data
            def __array__(self, dtype=None, copy=None): return np.asarray(self.data, dtype)
            @functools.cache
            def cube(self, x): return x**3

        class Decorated(Field):
            __init__ = functools.partialmethod(Field.__init__)

        class Derived(Field):
            def cube(self, x): return 2 * super().cube(x)
    """
    agrees(write, function(body, textwrap.dedent(head)))


@pytest.mark.parametrize("text", ["str(x)", "f'{x:.9g}'", "'%.9g' % x", "'{:.9g}'.format(x)"])
def test_a_number_that_is_read_back_from_its_text(write, text):
    model = hooked(write(function(f"return x * float({text})"))).f
    assert model(3.0) == 9
    with pytest.raises(UnsupportedError, match="text of a taped value"):
        tk.grad(model)(3.0)


def test_a_domain_error_that_is_caught_is_a_guard(write):
    body = "try:\n    return math.sqrt(x)\nexcept ValueError:\n    return x * x"
    model = hooked(write(function(body))).f
    with tk.push_tape():
        x = tk.array(-2.0)
        f = tk.ReducedFunctional(model(x), tk.Control(x))
    assert float(f(-3.0)) == 9
    with pytest.raises(tk.TapeError, match="sqrt"):
        f(4.0)


def test_a_number_that_was_converted_before_recording_keeps_its_derivative(write):
    package = hooked(write("class Model:\n    def __init__(self, k): self.k = float(k)"))
    k = tk.array(3.0)
    model = package.Model(k)
    with tk.push_tape():
        f = tk.ReducedFunctional(model.k * k, tk.Control(k))
    assert float(f.derivative()) == 6


def test_modules_that_are_imported_later_are_hooked_too(write):
    source = function("from . import late\nreturn late.g(x)")
    agrees(write, source, late="import math\ndef g(x): return math.sin(x)")


def test_the_hook_ends_with_its_block(write):
    first, second = (write("import numpy") for _ in range(2))
    with tk.install_import_hook(first, second):
        assert importlib.import_module(first).numpy is tk.numpy
    assert importlib.import_module(second).numpy is np
    assert hooked(first).numpy is tk.numpy
    del sys.modules[first]
    assert importlib.import_module(first).numpy is np


def test_a_part_of_a_package(write):
    name = write("import numpy", part="import numpy")
    assert hooked(f"{name}.part").numpy is tk.numpy
    assert sys.modules[name].numpy is np


def test_namespace_packages_and_archives(tmp_path, monkeypatch):
    (tmp_path / "without_init").mkdir()
    (tmp_path / "without_init" / "part.py").write_text("import numpy")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("zipped/__init__.py", "from .part import numpy")
        archive.writestr("zipped/part.py", "import numpy")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "all.zip")
    hooked("without_init")
    assert importlib.import_module("without_init.part").numpy is tk.numpy
    assert hooked("zipped").numpy is tk.numpy


def test_the_bytecode_cache_is_neither_read_nor_written(write, tmp_path):
    name = write("import numpy")
    hooked(name)
    assert not list(tmp_path.rglob("*.pyc"))
    del sys.modules[name]
    importlib.import_module(name)
    (cache,) = tmp_path.rglob("*.pyc")
    before = cache.read_bytes()
    del sys.modules[name]
    assert hooked(name).numpy is tk.numpy
    assert cache.read_bytes() == before


def test_tracebacks_and_errors_show_the_true_source(write):
    model = hooked(write(function("y = float(x)\nreturn np.polynomial.Chebyshev(y)(1)"))).f
    assert "y = float(x)" in inspect.getsource(model)
    with pytest.raises(UnsupportedError, match=r"^np\.polynomial\.Chebyshev would") as caught:
        tk.grad(model)(1.0)
    (frame,) = (f for f in traceback.extract_tb(caught.tb) if f.name == "f")
    assert frame.line == "return np.polynomial.Chebyshev(y)(1)"
    assert (frame.colno, frame.end_colno) == (11, 37)
    assert "hook" not in str(caught.value)


def test_a_block_has_the_line_of_the_package(write):
    model = hooked(write(function("y = math.sin(x)\nreturn y"))).f
    with tk.push_tape() as tape:
        model(tk.array(1.0))
    assert "__init__.py:5" in tape.summary()


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ((), "Name the packages"),
        ((math,), "takes the names"),
        (("a..b",), "takes the names"),
        (("scipy.sparse",), "cannot be hooked"),
        (("pytest",), "pytest is imported already"),
    ],
)
def test_bad_names(names, words):
    with pytest.raises(InputError, match=words):
        tk.install_import_hook(*names)


@pytest.mark.parametrize(
    "body",
    [
        "return math.sin(x)",
        "return np.array([x, x]).sum()",
        "u = np.ones(2)\nu += x\nreturn u[0]",
        "u = np.ones(2)\nu[0] = x\nreturn u[0]",
        "return (x * x).item()",
    ],
)
def test_a_refusal_in_a_package_that_is_not_hooked_names_the_hook(write, body):
    name = write("from .inner import f", inner=function(body))
    with pytest.raises(tk.TapeError, match=rf'install_import_hook\("{name}"\)'):
        tk.grad(importlib.import_module(name).f)(1.0)


@pytest.mark.parametrize(
    "body", ["(x * np.ones(2)).view(Grid)", "np.ones(2).view(Grid)[0] = x", "Grid(2)[:] += x"]
)
def test_a_subclass_of_ndarray_is_named(write, body):
    model = hooked(write(function(body, f"{HEAD}class Grid(np.ndarray): ..."))).f
    with pytest.raises(tk.TapeError, match=r"subclass of ndarray.*Grid|Grid is a subclass"):
        tk.grad(model)(1.0)


def test_compiled_code_gets_plain_constants_and_refuses_taped_values(write):
    head = f"{HEAD}from scipy.linalg.lapack import dgtsv"
    body = """
        side = np.ones(2)
        u = dgtsv(side, 4 * np.ones(3), side, np.ones(3))[3]
        u[0] = x**3
        return u.sum() + side.sum()
    """
    agrees(write, function(body, head))
    model = hooked(write(function("dgtsv(*[x * np.ones(n) for n in (2, 3, 2, 3)])", head))).f
    with pytest.raises(UnsupportedError, match=r"dgtsv is compiled code.*tapekit\.primitive"):
        tk.grad(model)(1.0)


JITTED = """
import math, numba
import numpy as np
from numpy import zeros
from . import settings

@numba.njit
def sines(u):
    out = zeros(len(u))
    for i in range(len(u)):
        out[i] = math.sin(float(u[i])) * settings.WEIGHTS[i] + np.sum(np.ones(2))
    return out

@numba.njit("void(f8[:])")
def change(u):
    u[0] = sines(u)[1]

def f(x):
    u = np.ones(2)
    change(u)
    v = sines(u) + numba.vectorize(lambda a: abs(a))(u)
    v[0] += x**3
    return np.sum(v * u)
"""


@pytest.mark.parametrize("is_hooked", [True, False])
def test_numba(write, is_hooked):
    pytest.importorskip("numba")
    source, settings = JITTED, "import numpy as np\nWEIGHTS = np.array([1.0, 2.0])"
    if is_hooked:
        package = hooked(write(source, settings=settings))
    else:
        source, settings = (s.replace(" numpy", " tapekit.numpy") for s in (source, settings))
        package = importlib.import_module(write(source, settings=settings))
    first = 2 * math.sin(1) + 2
    value = (math.sin(first) + 2 + first + 8) * first + first + 1
    assert tk.value_and_grad(package.f)(2.0) == pytest.approx((value, 12 * first))
    with pytest.raises(UnsupportedError, match=r"\.sines is compiled code.*tapekit\.primitive"):
        tk.grad(package.sines)(np.ones(2))


def test_numba_may_be_imported_before_or_after_tapekit():
    pytest.importorskip("numba")
    # The first call raises before anything is compiled.
    program = """
        import tapekit as tk, tapekit.numpy, numba
        try:
            tk.grad(numba.njit(lambda x: x))(1.0)
        except tk.TapeError as error:
            print(error)
    """
    for first in ("", "import numba"):
        command = [sys.executable, "-c", first + textwrap.dedent(program)]
        run = subprocess.run(command, cwd=Path(tk.__file__).parents[1], capture_output=True)
        assert b"is compiled code" in run.stdout, run.stderr
