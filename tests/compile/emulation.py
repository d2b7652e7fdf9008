"""Runs generated source as plain Python, and checks each access against its buffer's size.

It also checks the promise that buffers do not overlap. With `MACHINE_CODE` set, as by
`make test-kernels`, the same tests run the real kernels.
"""

import ctypes
import os
from collections import Counter, defaultdict

import numpy as np
import scipy.special

from tapekit.backends.native import contractions, memory, scripts, terms
from tapekit.backends.native.functions import FUNCTIONS
from tapekit.backends.native.loops import fusion, nests
from tapekit.compile import layout, saving


def words(address):
    return ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))


def call(address, *arguments):
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))(address)(*arguments)


class Emulator:
    def __init__(self):
        self.buffers, self.kernels, self.numbers = {}, [], {}
        self.users = defaultdict(set)
        self.names = {
            name: getattr(np, name, None) or getattr(scipy.special, name) for name in FUNCTIONS
        }
        self.names.update(
            INF=np.inf,
            NAN=np.nan,
            words=words,
            peek=lambda address: words(address)[0],
            call=call,
            gemm=self.gemm,
            array=self.array,
            scratch=self.scratch,
            zero_lanes=np.zeros,
            load_lanes=self.load_lanes,
            store_lanes=self.store_lanes,
            transpose=self.transpose,
            load=self.load,
            load_index=lambda array, i: int(self.load((array[0], array[1].view(np.int32)), i)),
            store=self.store,
            store_add=self.combining(np.add),
            store_maximum=self.combining(np.maximum),
            store_minimum=self.combining(np.minimum),
            from_index=np.float64,
            where=lambda mask, a, b: a if mask else b,
            as_real=np.float64,
            as_index=lambda value: int(value) if np.isfinite(value) else -1,
            lanes=lambda a, b, first=0, last=np.inf: range(max(a, first), min(b, last)),
            lanes_around=lambda a, b, low, high: [*range(a, low), *range(high, b)],
            prefetch=lambda array, index: None,
            larger=max,
            smaller=min,
            clamp=lambda index, length: min(max(index, 0), length - 1),
            wrap=lambda index, length: index % length,
            inside=lambda index, start, stop: np.bool_(start <= index < stop),
        )

    def array(self, table, number):
        self.users[table[number]].add(number)
        address = table[number]
        if address in self.buffers:
            return address, self.buffers[address].data
        stack = next(x for x in self.buffers.values() if 0 < address - x.address < 8 * x.size)
        return address, stack.data[(address - stack.address) // 8 :]

    def load(self, array, index):
        assert 0 <= index < len(array[1])
        return array[1][index]

    def store(self, array, index, value):
        assert 0 <= index < len(array[1])
        assert len(self.users[array[0]]) == 1
        array[1][index] = value

    def scratch(self, size, number):
        self.users["scratch", number].add(number)
        return ("scratch", number), np.full(size, np.nan)

    def load_lanes(self, array, index, width):
        assert 0 <= index <= len(array[1]) - width
        return array[1][index : index + width].copy()

    def store_lanes(self, array, index, lanes):
        assert 0 <= index <= len(array[1]) - len(lanes)
        assert len(self.users[array[0]]) == 1
        array[1][index : index + len(lanes)] = lanes

    def transpose(self, source, start, stride, target, other_start, other_stride, width):
        tile = np.array([self.load_lanes(source, start + k * stride, width) for k in range(width)])
        for k, row in enumerate(tile.T):
            self.store_lanes(target, other_start + k * other_stride, row)

    def gemm(self, a, b, c, k, rows, columns, inner, left, right):
        assert len(self.users[c[0]]) == 1
        a, b = (
            a[1][k * rows * inner :][: rows * inner],
            b[1][k * inner * columns :][: inner * columns],
        )
        a = a.reshape(inner, rows).T if left else a.reshape(rows, inner)
        b = b.reshape(columns, inner).T if right else b.reshape(inner, columns)
        c[1][k * rows * columns :][: rows * columns] = (a @ b).ravel()

    def combining(self, ufunc):
        return lambda array, i, value: self.store(array, i, ufunc(self.load(array, i), value))

    def address_of(self, source, origins):
        if source not in self.numbers:
            scope = dict(self.names)
            exec(source, scope)
            self.numbers[source] = len(self.kernels)
            self.kernels.append(scope["kernel"])
        origins["emulated"] += 1
        return self.numbers[source]

    def batch(self, calls, tables, most_threads):
        rows, tables = list(zip(calls[::3], calls[1::3], calls[2::3])), memoryview(tables)

        def run():
            at, turns = 0, Counter()
            while at < len(rows):
                number, start, extent = rows[at]
                if extent < 0:
                    turns[at] = (turns[at] + 1) % number
                    at += extent if turns[at] else 1
                    continue
                at += 1
                # Shares in reverse order show up a loop whose turns are not independent.
                for first, last in (
                    [(extent // 2, extent), (0, extent // 2)] if extent else [(0, 0)]
                ):
                    self.users.clear()
                    with np.errstate(all="ignore"):
                        self.kernels[number](tables[start:], first, last)

        return run


def emulate(monkeypatch, as_if_large=False):
    """With `as_if_large`, small arrays are split, shared and computed again as large ones are."""
    emulator, fresh, new = Emulator(), memory.Buffer.__init__, memory.Memory._fresh

    def noted(buffer, data, address):
        fresh(buffer, data, address)
        emulator.buffers[address] = buffer

    def poisoned(self, size):
        buffer = new(self, size)
        buffer.data[...] = np.nan
        return buffer

    monkeypatch.setattr(memory.Memory, "_fresh", poisoned)
    monkeypatch.setattr(memory.Buffer, "__init__", noted)
    if not os.environ.get("MACHINE_CODE"):
        monkeypatch.setattr(contractions, "_CACHED", 0)  # Python takes seconds over tiles.
        monkeypatch.setattr(scripts, "address_of", emulator.address_of)
        monkeypatch.setattr(scripts, "Batch", emulator.batch)
        monkeypatch.setattr(scripts, "driver", lambda: None)
    if as_if_large:
        monkeypatch.setattr(layout, "_LEAST_GAIN", 0)
        monkeypatch.setattr(fusion, "SHARED", 4)
        monkeypatch.setattr(fusion, "_SHORTEST_SHARED", 2)
        monkeypatch.setattr(fusion, "IN_CACHE", 0)
        monkeypatch.setattr(fusion, "_LONG_ROW", 2)
        monkeypatch.setattr(saving, "IN_CACHE", 0)
        monkeypatch.setattr(nests, "_LONG", 2)
        monkeypatch.setattr(nests, "_WORTH_A_CORE", 1)
        monkeypatch.setattr(terms, "_LONG_SUM", 4)
        monkeypatch.setattr(terms, "_LONG_ROW", 2)
    return emulator
