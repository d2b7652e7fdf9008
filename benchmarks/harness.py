"""What every benchmark shares: how it times, and how it reports."""

import gc
import time
import tracemalloc
from dataclasses import dataclass


@dataclass
class Row:
    """One line of the table. A row without a bound is there for reference."""

    work: str
    figure: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""

    @property
    def target(self):
        if self.at_most is not None:
            bound, met = f"at most {self.at_most:g}", self.figure <= self.at_most
        elif self.at_least is not None:
            bound, met = f"at least {self.at_least:g}", self.figure >= self.at_least
        else:
            return ""
        return f"{bound}, {'met' if met else '**missed**'}"


HEADING = "| Work | Figure | Target | Detail |\n|---|---|---|---|"


def print_rows(rows):
    """Prints each row as soon as it is measured, as it stands in docs/benchmarks.md."""
    for row in rows:
        figure = f"{row.figure:,.0f}" if row.figure >= 100 else f"{row.figure:.3g}"
        print(f"| {row.work} | {figure} {row.unit} | {row.target} | {row.detail} |", flush=True)


def seconds(function):
    gc.collect()
    start = time.perf_counter()
    result = function()
    elapsed = time.perf_counter() - start
    del result  # Freeing what it made is not part of the work.
    return elapsed


def best_of(*functions, repeats=5):
    """The shortest time of each function. They take turns, so that noise hits all alike."""
    rounds = [[seconds(function) for function in functions] for _ in range(repeats)]
    return [min(times) for times in zip(*rounds)]


def median_pair(ours, theirs, repeats):
    """The times of the turn with the median ratio, for a target with little room.

    The machine's speed drifts, so one lucky turn would decide `best_of`. A short run is lucky
    more often than a long one.
    """
    turns = [(seconds(ours), seconds(theirs)) for _ in range(repeats)]
    return sorted(turns, key=lambda turn: turn[0] / turn[1])[repeats // 2]


def peak_bytes(function):
    """The most that Python and NumPy held at once, of what they allocated during the call."""
    gc.collect()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def milliseconds(**times):
    return ", ".join(
        f"{name.replace('_', ' ')} {1e3 * t:,.3g} ms"
        if t < 1
        else f"{name.replace('_', ' ')} {t:.3g} s"
        for name, t in times.items()
    )
