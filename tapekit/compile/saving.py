"""Chooses what a replay saves for the derivatives, and so what they compute again."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from math import inf

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from tapekit.backends.native.functions import EXPENSIVE, FUNCTIONS, INLINE
from tapekit.backends.native.loops.fusion import IN_CACHE
from tapekit.backends.native.terms import Term, TermKind, ancestors

_ENDLESS = 2**30

_UNSTORED, _EXPONENTIAL, _ADDITION = 1.15, 0.9, 0.007
"""In trips through memory: saving what the replay would not store, and computing an entry again."""


def choose_saved(
    needed: Collection[Term],
    stored: Collection[Term],
    shares: Mapping[Term, float],
    among: Container[Term],
) -> list[Term]:
    """The terms that cost least to save, with the work from them to `needed`: a minimum cut.

    A term that the replay has `stored` anyway costs one trip through memory. An input costs its
    share of that, since other segments may read the same array. Only terms `among` these are saved.
    """
    terms = [term for term in ancestors(needed) if term.kind is not TermKind.FILL]
    if not terms:
        return []
    prices = [term.size * shares.get(term, 1 if term in stored else _UNSTORED) for term in terms]
    scale = min(64.0, _ENDLESS / 4 / (sum(prices) + 1))
    # Term k is the edge from vertex 2k to 2k + 1.
    entry = {term: 2 * k for k, term in enumerate(terms)}
    source, sink = 2 * len(terms), 2 * len(terms) + 1
    edges = {}
    for term, price in zip(terms, prices):
        edges[entry[term], entry[term] + 1] = 1 + int(scale * price) if term in among else _ENDLESS
        edges.update({(entry[x] + 1, entry[term]): _ENDLESS for x in term.operands if x in entry})
        if work := _work(term, stored):
            edges[source, entry[term]] = _ENDLESS if work == inf else int(scale * work * term.size)
        if term in needed:
            edges[entry[term] + 1, sink] = _ENDLESS
    ends = tuple(np.array(list(edges), np.int32).T)
    capacity = csr_array((np.array(list(edges.values()), np.int32), ends), (sink + 1, sink + 1))
    spare = (capacity - maximum_flow(capacity, source, sink).flow) > 0
    # Of equal cuts, the one nearest to the sink leaves the least to compute again.
    late = set(breadth_first_order(spare.T, sink, return_predecessors=False).tolist())
    return [term for term in terms if entry[term] not in late and entry[term] + 1 in late]


def _work(term: Term, stored: Collection[Term]) -> float:
    """The price of computing an entry again."""
    name = term.data if term.kind is TermKind.APPLY else None
    if name in INLINE and term.size > IN_CACHE:
        return _EXPONENTIAL
    if not _is_cheap(term, stored):
        return inf
    return _ADDITION * (FUNCTIONS[name].cost if name else 1) if term.size > IN_CACHE else 0


def _is_cheap(term: Term, stored: Collection[Term]) -> bool:
    if term.kind in (TermKind.INPUT, TermKind.CALL) or (term in stored and term.size <= IN_CACHE):
        return False
    if term.kind is TermKind.READ and term.operands[0].kind is TermKind.PATCH:
        # A few sensors must not have the whole field computed again.
        return 8 * term.size > term.operands[0].size
    if term.kind is TermKind.PATCH:
        return term.window is not None and term.window.is_injective
    return term.kind is not TermKind.APPLY or FUNCTIONS[term.data].cost < EXPENSIVE
