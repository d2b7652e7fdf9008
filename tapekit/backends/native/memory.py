"""Buffer assignment. It happens once, while a function is linked, and not when it runs.

A *place* is a `Buffer` or a `Cell`. The linker holds a `Lease` on it for each live value, and the
place is reused as soon as the last lease is dropped.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapekit.ir.types import Spec, Value, is_complex, make_spec

_LINE, _PAGE = 8, 512
_FIRST_CHUNK, _LARGEST_CHUNK = 2**12, 2**23
"""All in doubles."""


class Buffer:
    """Doubles at a fixed address."""

    __slots__ = ("address", "data", "leases", "size")

    def __init__(self, data: Any, address: int) -> None:
        self.data, self.size, self.address, self.leases = data, data.size, address, 0

    def get(self, spec: Spec) -> Value:
        if not spec.shape:
            return spec.dtype.type(self.data[0])
        return self.data.reshape(spec.shape).astype(spec.dtype)

    def put(self, value: Value) -> None:
        """None is zero."""
        value = np.array(value) if type(value) is list else value  # The rows that a scan saved.
        shape = getattr(value, "shape", ())
        data = self.data.reshape(shape) if len(shape) > 1 else self.data
        data[...] = 0 if value is None else value


class BufferPair(NamedTuple):
    """The planes of a complex value."""

    real: Buffer
    imaginary: Buffer

    def get(self, spec: Spec) -> Value:
        value = np.empty(self.real.size, complex)
        value.real, value.imag = self.real.data, self.imaginary.data
        return value.reshape(spec.shape).astype(spec.dtype, copy=False)[()]

    def put(self, value: Value) -> None:
        for plane, part in zip(self, (np.real, np.imag)):
            plane.put(None if value is None else part(value))


class Cell:
    """Holds any Python object, for values that no kernel reads."""

    __slots__ = ("leases", "value")

    def __init__(self) -> None:
        self.leases = 0
        self.value: Value = None

    def get(self, spec: Spec | None) -> Value:
        return self.value

    def put(self, value: Value) -> None:
        self.value = value


class Lease:
    """A counted reference to a place, which keeps it from being reused.

    Scripts refer only to places.
    """

    __slots__ = ("home", "place")

    def __init__(self, place: Any, home: list[Any] | None) -> None:
        """The place returns to the free list `home`. Without one, it is never overwritten."""
        self.place, self.home = place, home
        place.leases += 1

    def __del__(self) -> None:
        self.place.leases -= 1
        if not self.place.leases and self.home is not None:
            self.home.append(self.place)

    def share(self) -> Lease:
        return Lease(self.place, self.home)

    @property
    def is_sole(self) -> bool:
        return bool(self.place.leases == 1 and self.home is not None)

    def planes(self) -> list[Lease]:
        return [self]


class LeasePair(Lease):
    """The leases on both planes of a complex value."""

    __slots__ = ("_planes",)
    is_sole = False

    def __init__(self, real: Lease, imaginary: Lease) -> None:
        self.place, self._planes = BufferPair(real.place, imaginary.place), (real, imaginary)

    def __del__(self) -> None:
        pass

    def share(self) -> Lease:
        return LeasePair(*[plane.share() for plane in self._planes])

    def planes(self) -> list[Lease]:
        return list(self._planes)


def lease_for(spec: Spec | None, plane: Callable[[int], Lease]) -> Lease:
    """A lease for a real or complex value. `plane(size)` gives that of one plane."""
    assert spec is not None
    return LeasePair(plane(spec.size), plane(spec.size)) if is_complex(spec) else plane(spec.size)


class Memory:
    """Hands out places.

    Untouched pages cost nothing, so it takes no memory before the first run.
    """

    def __init__(self) -> None:
        self._own = 0
        self.ended_cells: list[Cell] = []
        self.errors: list[BaseException] = []
        """What Python has raised while a kernel was calling it."""
        self._idle: dict[int, list[Buffer]] = defaultdict(list)
        self._chunks: list[Any] = []
        self._filling: dict[bool, tuple[Any, int, int]] = {}
        """For small buffers and for large: a chunk, its address, and how much of it is used. A
        constant among large buffers would touch their pages."""
        self._constants: dict[int, tuple[Value, Lease]] = {}

    @cached_property
    def inner(self) -> Memory:
        """A second pool, for programs that Python runs while the buffers here are in use."""
        return Memory()

    @property
    def nbytes(self) -> int:
        return self._own + (self.inner.nbytes if "inner" in vars(self) else 0)

    def buffer(self, size: int) -> Lease:
        """Reuses the buffer that was freed last, which is the likeliest to be in the cache."""
        idle = self._idle[size]
        return Lease(idle.pop() if idle else self._fresh(size), idle)

    def cell(self) -> Lease:
        return Lease(Cell(), self.ended_cells)

    def fixed(self, size: int) -> Lease:
        return Lease(self._fresh(size), None)

    def constant(self, value: Value) -> Lease:
        """A read-only place for a constant. A contiguous array of doubles is not copied."""
        if id(value) not in self._constants:
            if value.ndim and value.dtype == np.float64 and value.flags.c_contiguous:
                lease = Lease(Buffer(value.reshape(-1), value.ctypes.data), None)
            else:
                lease = lease_for(make_spec(value.shape, value.dtype), self.fixed)
                lease.place.put(value)
            self._constants[id(value)] = value, lease
        return self._constants[id(value)][1].share()

    def _fresh(self, size: int) -> Buffer:
        # Arrays that all start at one offset in their pages would compete for the same cache sets.
        room = size if size < _LINE else size + 2 * _LINE + (size >= _PAGE) * 8 * _LINE
        chunk, address, start = self._filling.get(size >= _PAGE, ((), 0, 0))
        if start + room > len(chunk) or not address:
            wanted = min(max(_FIRST_CHUNK, self._own // 32), _LARGEST_CHUNK)
            chunk = np.empty(room * max(1, wanted // room) if room else wanted)
            self._chunks.append(chunk)
            address, start = chunk.ctypes.data, 0
        self._filling[size >= _PAGE] = chunk, address, start + room
        self._own += 8 * room
        if size >= _LINE:
            start += -(address // 8 + start) % _LINE
        return Buffer(chunk[start : start + size], address + 8 * start)
