"""The functions that are running when a node is recorded. It keeps no frame and no local."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from enum import IntEnum
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from os import sep
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from weakref import WeakValueDictionary

import numpy
import pyadjoint

Source = tuple[CodeType, int]
"""Code and an instruction's offset in it. Finding the line is slow, so it waits until needed."""


def source_key(source: Source | None) -> Hashable:
    """Equal for equal sources. Hashing the code object itself is slow."""
    return source and (id(source[0]), source[1])


class Call:
    """One run of a function, and the instruction of its caller that started it.

    A running frame holds its call as `f_trace`, the one attribute of a frame that takes an object.
    So each frame is looked at once, however deep the stack. Python calls that object only while a
    trace function is set, and debuggers put their own in its place.
    """

    __slots__ = ("__weakref__", "caller", "code", "is_direct", "is_users", "offset")

    def __init__(self, code: CodeType, caller: Call | None, offset: int, is_direct: bool) -> None:
        self.code, self.caller, self.offset = code, caller, offset
        self.is_users = not OWNERS[code.co_filename]
        self.is_direct = is_direct
        """False if tapekit made the call, as of a residual. One instruction may then run it
        often."""

    def __call__(self, *event: Any) -> None:
        """As a trace function, it does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Call, (self.code, self.caller, self.offset, self.is_direct)

    def path(self) -> list[Call]:
        """The calls from the outermost down to this one."""
        calls = [self]
        while calls[-1].caller is not None:
            calls.append(calls[-1].caller)
        return calls[::-1]


Anchor = tuple[Call, int]
"""A call, and the offset of the instruction that it has reached."""


class Owner(IntEnum):
    """Whose code a file is."""

    USER = 0
    LIBRARY = 1
    """Its functions show as scopes, but its lines mean nothing to the user."""
    MACHINERY = 2
    """tapekit, pyadjoint and NumPy, which do not show at all."""


_PACKAGE = Path(__file__).parent.parent
_PYADJOINT = Path(pyadjoint.__file__).parent
_MACHINERY = tuple(f"{path}{sep}" for path in (_PACKAGE, _PYADJOINT, Path(numpy.__file__).parent))
_LIBRARIES = tuple(
    f"{_PYADJOINT.with_name(name)}{sep}"
    for name in ("scipy", "skfem", "firedrake", "dolfinx_adjoint")
)


class _Owners(dict[str, Owner]):
    def __missing__(self, file: str) -> Owner:
        owner = Owner.LIBRARY if file.startswith(_LIBRARIES) else Owner.USER
        if file.startswith(_MACHINERY) and file != str(_PACKAGE / "demo.py"):
            owner = Owner.MACHINERY
        self[file] = owner
        return owner


OWNERS = _Owners()
"""The `Owner` of each file, by its name."""
_HIDDEN = Owner.MACHINERY
_RESUMES = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_SHARED: WeakValueDictionary[tuple[int, int, int], Call] = WeakValueDictionary()
"""For frames that cannot hold their own: one call for all runs from the same instruction."""


def current_source(depth: int = 2) -> Source:
    """The innermost running line that is the user's, and not a library's.

    The innermost `depth` frames are known to be tapekit's. They are skipped, since looking at a
    frame is the main cost.
    """
    frame = sys._getframe(depth)
    while OWNERS[frame.f_code.co_filename] and (caller := frame.f_back):
        frame = caller
    return frame.f_code, frame.f_lasti


def direct_source() -> Source | None:
    """The line that called the caller, if it is the user's."""
    frame = sys._getframe(1).f_back
    return None if not frame or OWNERS[frame.f_code.co_filename] else (frame.f_code, frame.f_lasti)


def current_site(depth: int = 2) -> tuple[Source, Call]:
    """`current_source`, and the innermost call, which may be a library's."""
    frame = sys._getframe(depth)
    while type(call := frame.f_trace) is not Call:
        if OWNERS[frame.f_code.co_filename] is not _HIDDEN or frame.f_back is None:
            call = _entered(frame)
            break
        frame = frame.f_back
    return (call.code, frame.f_lasti) if call.is_users else current_source(depth + 1), call


def current_anchor() -> Anchor:
    (code, offset), call = current_site()
    while call.code is not code and call.caller is not None:
        call = call.caller
    return call, offset if call.code is code else 0


def _entered(frame: FrameType) -> Call:
    """Make the `Call` of a frame, and those of the frames around it that have none yet."""
    outer = frame.f_back
    if outer and type(caller := outer.f_trace) is Call and frame.f_code.co_name != "<module>":
        return _new_call(frame, caller, outer.f_lasti, True)  # The usual case.
    new: list[tuple[FrameType, int, bool]] = []
    call: Any = None
    while frame.f_code.co_name != "<module>" and (outer := frame.f_back):
        while OWNERS[outer.f_code.co_filename] is _HIDDEN and (further := outer.f_back):
            outer = further
        new.append((frame, outer.f_lasti, outer is frame.f_back))
        frame = outer
        if type(frame.f_trace) is Call:
            call = frame.f_trace
            break
    else:
        new.append((frame, 0, False))
    for frame, offset, is_direct in reversed(new):
        call = _new_call(frame, call, offset, is_direct)
    return call  # type: ignore[no-any-return]


def _new_call(frame: FrameType, caller: Call | None, offset: int, is_direct: bool) -> Call:
    code = frame.f_code
    call = Call(code, caller, offset, is_direct)
    if code.co_flags & _RESUMES or frame.f_trace is not None or sys.gettrace() is not None:
        return _SHARED.setdefault((id(code), id(caller), offset), call)
    frame.f_trace = call
    return call


def common_call(calls: Iterable[Call | None]) -> Call | None:
    """The innermost call that all of these are inside."""
    path: list[Call] | None = None
    levels: dict[Call, int] = {}
    """For each call that has been met: where its callers join the path."""
    for call in filter(None, dict.fromkeys(calls)):
        if path is None:
            path = call.path()
            levels = {outer: level for level, outer in enumerate(path)}
        met, outer = [], call
        while outer not in levels:
            if outer.caller is None:
                return None
            met.append(outer)
            outer = outer.caller
        levels.update(dict.fromkeys(met, levels[outer]))
        del path[levels[outer] + 1 :]
    return path[-1] if path else None
