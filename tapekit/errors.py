"""The errors that tapekit raises. Each is also the built-in error that NumPy users would catch."""

import pickle
import re
from collections.abc import Callable
from math import isfinite
from numbers import Real
from typing import ClassVar

import numpy as np
import pyadjoint.checkpointing

from tapekit.console import printable

__all__ = ["BranchError", "MissingRuleError", "SolveError", "TapeError"]

_CERTAIN_BYTES = 2**26
"""So much memory is taken to be free without asking."""


class TapeError(Exception):
    """Base of every error that tapekit raises itself.

    Args:
        args: The message.

    >>> import tapekit as tk
    >>> f = tk.trace(lambda x: x**3, 2.0)
    >>> try:
    ...     f([1.0, 2.0])
    ... except tk.TapeError:
    ...     print("wrong shape")
    wrong shape
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(TapeError, ValueError):
    """An argument has the wrong shape, count, value or origin."""


class UnsupportedError(TapeError, TypeError):
    """What was asked would take a value off the tape."""

    listeners: ClassVar[list[Callable[["UnsupportedError"], None]]] = []
    """Told of each refusal, since a program may catch it and go on."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        for listener in self.listeners:
            listener(self)


class PicklingError(UnsupportedError, pickle.PicklingError):
    """A functional holds something that cannot be sent to another process, or copied."""


class MissingRuleError(TapeError, NotImplementedError):
    """A block lacks the rule that a sweep needs.

    Args:
        args: The message.

    >>> import tapekit as tk
    >>> f = tk.trace(tk.primitive(lambda x: x**3), 2.0)
    >>> try:
    ...     f.derivative()
    ... except tk.errors.MissingRuleError:
    ...     print("no vjp")
    no vjp
    """


class BranchError(TapeError):
    """At this point the program would take another path than the recorded one.

    Args:
        args: The message.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x * x if x > 0 else -x
    >>> try:
    ...     tk.ReducedFunctional(J, tk.Control(x))(-1.0)
    ... except tk.errors.BranchError:
    ...     print("another path")
    another path
    """

    guard: object = None
    """The block variable of the guard that failed."""


class SolveError(TapeError, np.linalg.LinAlgError):
    """A solve failed, or its derivative does not exist.

    Args:
        args: The message.

    >>> import tapekit as tk
    >>> try:
    ...     tk.solve_nonlinear(lambda u: u**2 + 1, 3.0)
    ... except tk.errors.SolveError:
    ...     print("no root")
    no root
    """


class TooLargeError(TapeError, MemoryError):
    """A result would not fit in memory."""


class CheckpointError(TapeError, pyadjoint.checkpointing.CheckpointError):
    """A schedule, a memory budget or a snapshot does not serve the tape."""


def locate(error: BaseException, where: str) -> None:
    """Say on `error` where it arose, and keep its type, which callers may be catching."""
    if isinstance(error, TapeError) and error.args:
        error.args = (f"{error.args[0]}\n  in {where}", *error.args[1:])
    else:
        error.add_note(f"tapekit: in {where}")


def parse_bytes(memory: object, error: type[TapeError]) -> int:
    amount = float(memory) if isinstance(memory, Real) else 0.0
    if found := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(memory).lower()):
        amount = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    if not (isfinite(amount) and amount >= 1):
        raise error(
            f'memory={memory!r} is no amount. Give a number of bytes, or a text such as "2 GB".'
        )
    return int(amount)


def bytes_text(size: float) -> str:
    units = ["B", "kB", "MB", "GB", "TB"]
    while size >= 999.5 and len(units) > 1:
        size, units = size / 1000, units[1:]
    return f"{size:,.0f} {units[0]}" if size >= 100 else f"{size:.3g} {units[0]}"


def fits_in_memory(needed: int) -> bool:
    return needed <= _CERTAIN_BYTES or needed <= _free_memory()


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Refuse `what` before it takes more bytes than are free, since that may end the process."""
    if not fits_in_memory(needed):
        sizes = f"{bytes_text(needed)}, and {bytes_text(_free_memory())}"
        raise TooLargeError(f"{what} takes {sizes} are free. {remedy}")


def _free_memory() -> int:
    from psutil import virtual_memory

    return int(virtual_memory().available)
