"""Who is asking an array for its data, which only the calling frames can tell, and what to call
instead."""

from __future__ import annotations

import dis
import linecache
import re
import sys
from contextlib import suppress
from functools import reduce
from importlib import import_module
from itertools import islice, takewhile
from types import FrameType
from typing import Any

import numpy as np

_SPARSE_OPERATORS = {"_matmul_dispatch", "_rmatmul_dispatch"}
_SPARSE_SCALINGS = {"multiply", "_multiply_2d_with_broadcasting", "_divide"}
_RENAMED = {"pow": "power", "fsum": "sum", "phase": "angle"}
_LIBRARIES = "numpy", "scipy", "tapekit", "skfem"
DISPLAYS = "matplotlib", "mpl_toolkits"
_REMAINDERS = {(dis.opmap["BINARY_OP"], argument) for argument in (6, 19)}  # % and %=
_PRODUCT = dis.opmap["BINARY_OP"], 5
_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "STORE_SLICE") if name in dis.opmap}


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _instruction(frame: FrameType) -> tuple[int, int]:
    code = frame.f_code.co_code
    return code[frame.f_lasti], code[frame.f_lasti + 1]


def _library_frames(frame: FrameType) -> tuple[list[FrameType], FrameType]:
    """The frames of numerical libraries from `frame` outwards, and the one that called them."""
    frames = []
    while _module(frame).partition(".")[0] in _LIBRARIES and frame.f_back is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames, frame


def is_in(frame: FrameType, modules: str | tuple[str, ...]) -> bool:
    return _module(frame).startswith(modules)


def is_library(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in _LIBRARIES + DISPLAYS


def _sparse_calls(frame: FrameType) -> list[str]:
    """The functions of `scipy.sparse` that led to `frame`, innermost first."""
    frames = takewhile(lambda f: _module(f).startswith("scipy.sparse"), _library_frames(frame)[0])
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


def uses_our_numpy(frame: FrameType) -> bool:
    """Whether `frame` is of a program that has `tapekit.numpy` in the place of NumPy."""
    if frame.f_code.co_name == "__instancecheck__" and frame.f_back is not None:
        frame = frame.f_back
    names, ours = frame.f_globals, sys.modules.get("tapekit.numpy")
    if ours is None or names is vars(ours):
        return False
    return names.get("np") is ours or names.get("numpy") is ours or names.get("zeros") is ours.zeros


def is_display(frame: FrameType) -> bool:
    """A plot, or one of NumPy's assertions: nothing comes back from them into the model."""
    frames, outer = _library_frames(frame)
    is_assertion = bool(frames) and is_in(frames[-1], "numpy.testing")
    return is_assertion or _module(outer).partition(".")[0] in DISPLAYS


def is_formatting(frame: FrameType) -> bool:
    """`"%g" % x`. A number on the left of `%` would have deferred to the array."""
    return _instruction(frame) in _REMAINDERS


def is_multiplying(frame: FrameType) -> bool:
    return _instruction(frame) == _PRODUCT


def is_storing(frame: FrameType) -> bool:
    return _instruction(frame)[0] in _STORES and not _library_frames(frame)[0]


def public_name(function: Any) -> str:
    """The name under which users know a function, as in "np.linalg.eig"."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{public_name(owner)}.{function.__name__}"
    name = function.__name__
    if isinstance(owner, np.ndarray):
        return f"ndarray.{name}"
    module = getattr(function, "__module__", None)
    if module is None:
        is_special = hasattr(sys.modules.get("scipy.special"), name)
        return f"scipy.special.{name}" if is_special else str(name)
    parts = list(takewhile(lambda part: not part.startswith("_"), module.split(".")))
    if parts == ["builtins"]:
        return f"{name}()"
    return ".".join(["np" if part == "numpy" else part for part in parts] + [name])


def called_function(frame: FrameType) -> str | None:
    """The name of the function that the user called, and that led to `frame`."""
    frames, user = _library_frames(frame)
    with suppress(AttributeError, KeyError):
        first, *rest = _callee_text(user).split(".")
        names = {**user.f_builtins, **user.f_globals, **user.f_locals}
        return public_name(reduce(getattr, rest, names[first]))
    for outer in reversed(frames):
        if is_in(outer, "tapekit.arrays"):
            continue
        function = getattr(sys.modules[_module(outer)], outer.f_code.co_name, None)
        if callable(function) and not outer.f_code.co_name.startswith("_"):
            return public_name(function)
    return None


def _callee_text(frame: FrameType) -> str:
    line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    text = linecache.getline(frame.f_code.co_filename, line or 0, frame.f_globals)
    found = re.match(r"([\w.]+)\(", text.encode()[column or 0 :].decode(errors="ignore"))
    return found[1] if found else ""


def replacement(name: str) -> str | None:
    """What to call in place of the function `name`, as a sentence."""
    module, _, function = name.rpartition(".")
    if module.startswith("skfem"):
        if function == "bmat":
            return "Use tapekit.scipy.sparse.bmat."
        return "Use interpolate, assemble, condense, solve and project of tapekit.fem."
    if module in ("math", "cmath"):
        function = re.sub("^a(?=sin|cos|tan)", "arc", _RENAMED.get(function, function))
        if function in np.__all__:
            return f"Use np.{function}."
        return "Use the function of NumPy or scipy.special that does the same."
    if module == "ndarray":
        return f"Use np.{function}, or make the plain array with tapekit.numpy."
    if module == "np" and function.startswith(("float", "complex", "double")):
        return "Leave it out: taped values are in double precision already."
    if module != "np" and not module.startswith("scipy."):
        return None
    own = "numpy" if module == "np" else module
    with suppress(ImportError, AttributeError):
        ours, theirs = (getattr(import_module(m), function) for m in (f"tapekit.{own}", own))
        if ours is not theirs:
            stack = " To join taped values, np.stack works too." if module == "np" else ""
            return f"Use tapekit.{own}.{function}.{stack}"
    return None
