"""How many threads compiled code may use."""

from __future__ import annotations

import os

_PATIENCE = 20
"""Trials cost no more than one part in so many."""


def core_count() -> int:
    """How many cores this process may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def thread_count() -> int:
    """The most threads to use. It is read for each sweep, so a running program may change it."""
    if chosen := os.environ.get("TAPEKIT_NUM_THREADS"):
        if not _is_count(chosen):
            raise ValueError(f"Set TAPEKIT_NUM_THREADS to a positive integer, not {chosen!r}.")
        return int(chosen)
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(int(outermost), core_count()) if _is_count(outermost) else core_count()


class ThreadTuner:
    """Chooses between one thread and many for a batch, by timing its runs.

    Which is quicker depends on the caches and on the load of the machine. So the slower way is
    tried again from time to time.
    """

    def __init__(self) -> None:
        self._seconds: dict[int, list[float]] = {}
        """By the number of threads, the last two."""
        self._since_trial = 0.0

    def choose(self, most: int) -> int:
        # The first run pays for fresh memory, so it takes two to judge by.
        if len(self._seconds.get(most, ())) < 2:
            return most
        if 1 not in self._seconds:
            return 1
        (best, quicker), (worst, slower) = sorted((min(self._seconds[n]), n) for n in (most, 1))
        self._since_trial += best
        if self._since_trial < _PATIENCE * max(worst - best, best / 4):
            return quicker
        self._since_trial = 0.0
        return slower

    def note(self, threads: int, seconds: float) -> None:
        self._seconds[threads] = [*self._seconds.get(threads, ())[-1:], seconds]


def _is_count(text: str) -> bool:
    return text.strip().isdecimal() and int(text) > 0
