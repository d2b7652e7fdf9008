"""Bisection in a sorted table, as a procedure."""

from __future__ import annotations

from tapekit.backends.native.terms import Procedure, Term, Terms

_SHARED = 16_384

_HEAD = """def kernel(table, first, last):
    entries = array(table, 0)
    keys = array(table, 1)
    y = array(table, 2)
    for i in range({turns}):
        key = load(keys, i)
        at = 0
"""
# As in NumPy, a NaN passes every entry.
_STEP = "        at += {half} * ~(load(entries, at + {half} - 1) {stops} key)\n"
_TAIL = "        store(y, i, from_index(at))\n"


def insertion_points(terms: Terms, entries: Term, keys: Term, passes_equals: bool) -> Term:
    """The steps have no branches, so that the searches for several keys overlap."""
    count, steps, extent = entries.size + 1, [], keys.size * (keys.size >= _SHARED)
    while count > 1:
        steps.append(_STEP.format(half=count // 2, stops=">" if passes_equals else ">="))
        count -= count // 2
    source = "".join([_HEAD.format(turns="first, last" if extent else keys.size), *steps, _TAIL])
    return terms.call(
        Procedure(source, 8 * len(steps) * keys.size, extent), keys.shape, entries, keys
    )
