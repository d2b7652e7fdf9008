"""Reads the calling frames, to tell who is asking an array for its data or its class.

A plot may have the values, SciPy's sparse operators must defer to the array, and an error should
name the user's own call. All that reads bytecode for such questions is here.
"""

from __future__ import annotations

import dis
import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial, reduce
from itertools import accumulate, takewhile
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

_SPARSE_OPERATORS = {"_matmul_dispatch", "_rmatmul_dispatch"}
_SPARSE_SCALINGS = {"multiply", "_multiply_2d_with_broadcasting", "_divide"}
PLOTTERS = "matplotlib", "mpl_toolkits"
_LIBRARIES = {"numpy", "scipy", "tapekit", "skfem", *PLOTTERS}
_GO_BETWEENS = {"abc", "contextlib", "functools", "typing"}
_ASK_FOR_OTHERS = {*_GO_BETWEENS, "numpy._core.numeric"}  # That of `np.isscalar`.
_ENTRANCES = {
    *(f"tapekit.arrays.{name}" for name in ("buffers", "methods", "protocols", "ufuncs")),
    "tapekit.scipy._mirror",
}

_KNOW_ARRAYS = "tapekit.", "pyadjoint.", "scipy.sparse._", "numpy.matrixlib."
"""Modules that must see an `Array`'s true class, to record it or to defer an operator to it."""
_CONVERT_ARRAYS = (
    *("numpy.ma", "scipy.optimize._optimize", *PLOTTERS),
    *("h5py", "jax", "json", "pandas", "tensorflow", "torch", "xarray"),
)
"""Modules that must see it too: they hand what passes for an ndarray to compiled code as it is."""

_DRAWN = {"Artist", "Colormap", "LightSource", "_ScalarMappable", "TickHelper", "Widget"}
"""matplotlib's classes whose methods draw, as do the functions that take one of them first."""
_SET_UP_DRAWING = {"imsave", "Triangulation.__init__"}

_LOOKUPS = ("hasattr",), ("getattr",)
_REMAINDERS = {(dis.opmap["BINARY_OP"], argument) for argument in (6, 19)}  # % and %=
_PRODUCT = dis.opmap["BINARY_OP"], 5
_SCALINGS = {(dis.opmap["BINARY_OP"], argument) for argument in (18, 24)}  # *= and /=
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _instruction(frame: FrameType) -> tuple[int, int]:
    code = frame.f_code.co_code
    return code[frame.f_lasti], code[frame.f_lasti + 1]


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def library_frames(frame: FrameType) -> tuple[list[FrameType], FrameType]:
    """The frames of known libraries from `frame` outwards, and the user's, which called them."""
    frames = []
    while (is_library(frame) or _module(frame) in _GO_BETWEENS) and frame.f_back is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames, frame


def is_in(frame: FrameType, modules: str | tuple[str, ...]) -> bool:
    return _module(frame).startswith(modules)


def is_library(frame: FrameType) -> bool:
    return _package(frame) in _LIBRARIES


def is_user(frame: Any) -> bool:
    """Whether a call comes from outside, and is no step of one of tapekit's own functions."""
    while (name := frame.f_globals.get("__name__")) in _ENTRANCES:
        frame = frame.f_back
    return not f"{name}.".startswith("tapekit.")


def _sparse_calls(frame: FrameType) -> list[str]:
    """The functions of `scipy.sparse` that led to `frame`, innermost first."""
    frames = takewhile(lambda f: _module(f).startswith("scipy.sparse"), library_frames(frame)[0])
    return [f.f_code.co_name for f in frames]


def is_sparse_operator(frame: FrameType) -> bool:
    """Whether a SciPy matrix is converting the other operand of `@`, `*` or `/`."""
    if not _module(frame).startswith("scipy.sparse"):
        return False
    name = frame.f_code.co_name
    return name in _SPARSE_OPERATORS or (
        name in _SPARSE_SCALINGS and _sparse_calls(frame)[-1] in ("__mul__", "__truediv__")
    )


def is_sparse_dot(frame: FrameType) -> bool:
    """COO's own `dot` only wants to see that its argument converts, and then uses `@`."""
    return frame.f_code.co_name == "dot" and _module(frame) == "scipy.sparse._coo"


def needs_true_class(frame: FrameType) -> bool:
    """Whether the code that tests an `Array`'s class must not take it for a plain value."""
    name = frame.f_globals.get("__name__")
    while name in _ASK_FOR_OTHERS and frame.f_back is not None:
        frame = frame.f_back
        name = frame.f_globals.get("__name__")
    return _needs_true_class(name)


@cache
def _needs_true_class(module: Any) -> bool:
    return f"{module}.".startswith((*_KNOW_ARRAYS, *(f"{name}." for name in _CONVERT_ARRAYS)))


def converts_arrays(package: str) -> bool:
    """Whether it is a library that computes with plain arrays, whatever it imports."""
    return package in (*_CONVERT_ARRAYS, "numba", "pyadjoint")


def asks_for_collection(frame: FrameType) -> bool:
    """Whether `frame` is inside `isinstance(x, collections.abc.Iterable)` or the like."""
    return _module(frame) == "abc" and first_argument(frame).__module__ == "collections.abc"


def is_shuffling(frame: FrameType) -> bool:
    """NumPy's compiled `shuffle` asks for a sequence before it swaps rows through views."""
    user = frame.f_back
    if user is None or not asks_for_collection(frame):
        return False
    return getattr(callee(user), "__name__", None) == "shuffle"


def is_display(frame: FrameType) -> bool:
    """Whether the values go to a plot, a text or one of NumPy's assertions, and so cannot come back
    into the model."""
    frames, user = library_frames(frame)
    if frames and is_in(frames[-1], "numpy.testing"):
        return "AssertionError" not in user.f_code.co_names  # One that is caught is a branch.
    if frames and frames[-1].f_code.co_name.startswith("format_float"):
        return True
    return any(_draws(each) for each in reversed(frames) if _package(each) in PLOTTERS)


def _draws(frame: FrameType) -> bool:
    code = frame.f_code
    if _module(frame) == "matplotlib.pyplot" or code.co_qualname in _SET_UP_DRAWING:
        return True
    kinds = {kind.__name__ for kind in type(first_argument(frame)).__mro__}
    if "Normalize" in kinds:  # Its limits are for colours, and its results may be for anything.
        return code.co_name in ("__init__", "vmin", "vmax", "autoscale", "autoscale_None")
    return not kinds.isdisjoint(_DRAWN)


def spoils_its_arguments(frame: FrameType) -> bool:
    """Whether `frame` calls an f2py function, such as LAPACK's, that would overwrite a constant.

    f2py takes what it has converted for its own copy, and works in it. The program means that only
    if the function has one such argument, and the call has its `overwrite_` keyword.
    """
    function = None if is_library(frame) else callee(frame)
    if type(function).__name__ != "fortran":
        return False
    options = set(re.findall(r"overwrite_\w+", str(function.__doc__)))
    keywords = (names for names in frame.f_code.co_consts if type(names) is tuple)
    return len(options) > any(not options.isdisjoint(names) for names in keywords)


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def is_formatting(frame: FrameType) -> bool:
    """Whether `frame` is at `"%g" % x`. Any other `%` would go to the array's own operator."""
    return _instruction(frame) in _REMAINDERS


def is_multiplying(frame: FrameType) -> bool:
    return _instruction(frame) == _PRODUCT


def is_scaling_in_place(frame: FrameType) -> bool:
    """SciPy lets `A *= x` fall back on `A * x` for a taped `x`. Only the caller's code shows it."""
    while is_in(frame, ("tapekit.arrays", "scipy.sparse")) and frame.f_back is not None:
        frame = frame.f_back
    return _instruction(frame) in _SCALINGS


def is_operating(frame: FrameType) -> bool:
    """Whether `frame` is at a binary operator or a comparison."""
    return dis.opname[_instruction(frame)[0]] in ("BINARY_OP", "COMPARE_OP")


def is_storing(frame: FrameType) -> bool:
    """Whether the user's code is at `a[i] = x`."""
    return _instruction(frame)[0] in _STORES and not library_frames(frame)[0]


def public_name(function: Any) -> str:
    """The name under which users know a function, as in "np.linalg.eig"."""
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.vectorize):  # It has the name of the function that it maps.
        return "np.vectorize"
    if not hasattr(function, "__name__"):  # An object that is called, such as a spline.
        return _name_of_object(function)
    name = function.__name__
    if isinstance(owner, np.ndarray):
        return f"ndarray.{name}"
    if owner is np.random.mtrand._rand:
        return f"np.random.{name}"
    if owner is not None and not isinstance(owner, ModuleType):
        return f"{public_name(owner)}.{name}"
    module = getattr(function, "__module__", None)
    if module is None:
        is_special = hasattr(sys.modules.get("scipy.special"), name)
        return f"scipy.special.{name}" if is_special else str(name)
    if module == "builtins":
        return f"{name}()"
    exports = (m for m in _homes(module) if vars(sys.modules.get(m, sys)).get(name) is function)
    return _dotted(next(exports, module), name)


def _dotted(module: str, name: str) -> str:
    parts = re.sub(r"^tapekit\.(?=numpy|scipy)", "", module).split(".")
    public = takewhile(lambda part: not part.startswith("_"), parts)
    return ".".join([*("np" if part == "numpy" else part for part in public), name])


def _name_of_object(value: Any) -> str:
    """The name under which its library exports it, as `scipy.stats.norm`, or else its class's."""
    for home in _homes(type(value).__module__):
        for name, each in vars(sys.modules.get(home, sys)).items():
            if each is value and not name.startswith("_"):
                return _dotted(home, name)
    return public_name(type(value))


def _homes(module: str) -> Iterator[str]:
    """The packages that may export a name of `module`, outermost first, and the module."""
    return accumulate(module.split("."), "{}.{}".format)


def callee(frame: FrameType) -> Any:
    """What `frame` is calling, if it is written as a name or a dotted one. Otherwise None."""
    with suppress(AttributeError, KeyError, ValueError):
        first, *rest = _callee_names(frame.f_code, frame.f_lasti)
        scope = next((s for s in (frame.f_locals, frame.f_globals) if first in s), frame.f_builtins)
        return reduce(getattr, rest, scope[first])
    return None


def called_function(frame: FrameType) -> str | None:
    """The name of the function that the user called, and that led to `frame`."""
    frames, user = library_frames(frame)
    function = callee(user)
    if isinstance(function, partial):
        function = function.func
    # One of Python's, such as `list` or `map`, only runs the library's function.
    is_between = getattr(function, "__module__", None) == "builtins" and is_below_library(frame)
    if function is not None and not is_between:
        return public_name(function)
    for outer in reversed(frames):
        name, first = outer.f_code.co_name, first_argument(outer)
        if is_in(outer, "tapekit.arrays") or not is_library(outer):
            continue
        if outer.f_code.co_varnames[:1] == ("self",):
            is_method = name not in ("__init__", "__call__", "wrapper")
            is_method &= not is_in(outer, "numpy.lib._index_tricks")  # As `np.r_[...]`.
            return public_name(first) + (f".{name}" if is_method else "")
        function = outer.f_globals.get(name)
        if callable(function) and not name.startswith("_"):
            return public_name(function)
    return None


def outside_packages(frame: FrameType) -> FrameType | None:
    """The nearest frame whose code is not installed, and so is the user's to edit."""
    found: FrameType | None = frame
    while found is not None and is_installed(found.f_code.co_filename):
        found = found.f_back
    return found


@lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    installed = "<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages()
    return file.startswith(installed) or "site-packages" in file


def is_below_library(frame: FrameType) -> bool:
    """Whether another library's Python code lies between `frame` and the user's."""
    return any(is_library(f) and _package(f) != "tapekit" for f in library_frames(frame)[0])


def _instructions(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instruction at `offset` and those before it, in reverse."""
    every = (i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG")
    return [i for i in every if i.offset <= offset][::-1]


@lru_cache(maxsize=256)
def _callee_names(code: CodeType, offset: int) -> tuple[str, ...]:
    """The parts of the dotted name that the instruction at `offset` calls, or none."""

    def start(instruction: Any) -> tuple[int, int]:
        return instruction.positions.lineno, instruction.positions.col_offset

    call, *before = _instructions(code, offset)
    names: list[str] = []
    # A call starts where its function does, and its arguments start later.
    for each in before if "CALL" in call.opname and start(call)[1] is not None else ():
        if start(each) != start(call):
            continue
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.insert(0, each.argval)
        elif each.opname.startswith(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF")):
            return each.argval, *names
        elif names or (each.opname.startswith("CALL") and "INTRINSIC" not in each.opname):
            break
    return ()


def asks_by_name(frame: FrameType, name: str) -> bool:
    """Whether `frame` is at `hasattr(x, name)` or `getattr(x, name, default)`."""
    code = frame.f_code
    return name in code.co_consts and _callee_names(code, frame.f_lasti) in _LOOKUPS


def strips_units(frame: FrameType) -> bool:
    """Whether an installed package that does not know tapekit asks `hasattr(x, "value")`.

    It is looking for a quantity with units, or the like, and would take an `Array` off the tape.
    """
    return asks_by_name(frame, "value") and _is_third_party(frame.f_code.co_filename)


@lru_cache(maxsize=256)
def _is_third_party(file: str) -> bool:
    return is_installed(file) and not any("tapekit" in line for line in linecache.getlines(file))
