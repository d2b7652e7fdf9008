"""How many threads compiled code may use."""

from __future__ import annotations

import os


def thread_count() -> int:
    """It is read anew for each sweep, so a running program may change it."""
    if chosen := os.environ.get("TAPEKIT_NUM_THREADS"):
        if not _is_count(chosen):
            raise ValueError(f"Set TAPEKIT_NUM_THREADS to a positive integer, not {chosen!r}.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(int(outermost), cores or 1) if _is_count(outermost) else cores or 1


def _is_count(text: str) -> bool:
    return text.strip().isdecimal() and int(text) > 0
