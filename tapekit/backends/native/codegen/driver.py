"""Runs a list of kernel calls without returning to Python, on several threads.

A parallel region for each kernel would cost as much as a step of a small grid does. So the threads
walk the whole list together. Each takes its own share of a call and then any that is still free,
so that a thread which the system holds back is not waited for.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from threading import get_native_id
from time import perf_counter
from typing import Any

import numpy as np

from tapekit.backends.native.codegen.cache import KERNEL, address_of
from tapekit.backends.native.threads import ThreadTuner, thread_count

# A call is three words: its kernel, its table, and the extent of its shared loop or 0. The board
# counts the finished shares, says whether the caller has started, and then notes for each share
# the last call in which it was claimed. A helper whose caller never starts gives up.
# A thread that gives way may lose its core for milliseconds, so it first spins for a part of one.
# A loop ends in three words too: its length, where its unit is, and minus the rows to go back.
# Each thread counts the turns of all open loops as the digits of one number.
_SOURCE = """
def kernel(table, thread, threads):
    calls = table[0]
    board = table[2]
    pause = table[3]
    if (threads > 1) & (thread == 0):
        count(board + 8)
    spins = 0
    if thread != 0:
        while peek(board + 8) == 0:
            spins += relax()
            if spins > 1000000:
                give_way(pause)
                spins += 100
            if spins > 2000000:
                return
    due = 0
    turn = 0
    digits = 0
    row = calls
    end = calls + 24 * table[1]
    while row < end:
        function = peek(row)
        arguments = peek(row + 8)
        extent = peek(row + 16)
        turn += 1
        row += 24
        if extent < 0:
            unit = peek(arguments)
            digits += unit
            if digits % (unit * function) < unit:
                digits -= unit * function
            else:
                row += 24 * (extent - 1)
        elif threads == 1:
            call(function, arguments, 0, extent)
        else:
            shares = larger(1, smaller(threads, extent))
            for attempt in range(shares * ((extent != 0) | (thread == 0))):
                share = (thread + attempt) % shares
                note = board + 128 * (share + 1)
                if peek(note) < turn:
                    if claim(note, turn):
                        first = extent * share // shares
                        call(function, arguments, first, extent * (share + 1) // shares)
                        count(board)
            due += shares
            spins = 0
            while peek(board) < due:
                spins += relax()
                if spins > 1000000:
                    give_way(pause)
"""


@cache
def driver() -> Callable[..., None]:
    return KERNEL(address_of(_SOURCE))


@cache
def _system() -> Any:
    loaders: Any = ctypes
    return ctypes.CDLL(None) if os.name == "posix" else loaders.windll.kernel32


@cache
def _pause() -> int | None:
    function = _system().sched_yield if os.name == "posix" else _system().SwitchToThread
    return ctypes.cast(function, ctypes.c_void_p).value


class _Helper:
    """A worker thread. It always takes the same share first, whose data are then in its cache."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "tapekit")
        self._id = self._pool.submit(get_native_id).result()

    def start(self, cores: set[int], work: Callable[..., None], *arguments: Any) -> None:
        if cores:
            with suppress(OSError):
                os.sched_setaffinity(self._id, cores)
        self._pool.submit(work, *arguments)


@cache
def _helper(process: int, number: int) -> _Helper:
    """The key has the process id, since a forked process has none of its parent's threads."""
    return _Helper()


def _other_cores() -> set[int]:
    """The cores for the helpers. Linux may otherwise leave one on the core of the caller."""
    if not hasattr(os, "sched_setaffinity"):
        return set()
    allowed = os.sched_getaffinity(0)
    return allowed - {_system().sched_getcpu()} or allowed


class Batch:
    """Kernel calls that run without Python between them.

    Each row of `calls` holds a kernel's address, where its table starts in `tables`, and the length
    of its parallel loop.
    """

    def __init__(self, calls: Any, tables: Any, most_threads: int) -> None:
        self._tables = np.array(tables, np.int64)
        self._calls = np.array(calls, np.int64).reshape(-1, 3)
        self._calls[:, 1] = self._tables.ctypes.data + 8 * self._calls[:, 1]
        self._head = np.array([self._calls.ctypes.data, len(self._calls), 0, _pause()], np.int64)
        self._address, self._most_threads = self._head.ctypes.data, most_threads
        self._tuner = ThreadTuner() if most_threads > 1 else None

    def __call__(self) -> None:
        if self._tuner is None:
            driver()(self._address, 0, 1)
            return
        threads, start = self._tuner.choose(min(self._most_threads, thread_count())), perf_counter()
        if threads == 1:
            driver()(self._address, 0, 1)
        else:
            self._run_on(threads)
        self._tuner.note(threads, perf_counter() - start)

    def _run_on(self, threads: int) -> None:
        # A helper may start late, when all is done. Its own board then tells it so.
        board = np.zeros(16 * (threads + 2), np.int64)
        head = self._head.copy()
        head[2] = board.ctypes.data + 64
        cores, run = _other_cores(), driver()

        def helping(thread: int, alive: Any = (self, board)) -> None:
            run(head.ctypes.data, thread, threads)

        for thread in range(1, threads):
            _helper(os.getpid(), thread).start(cores, helping, thread)
        run(head.ctypes.data, 0, threads)
