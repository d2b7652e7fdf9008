"""Chooses what a replay saves for the derivatives, and so what they compute again."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from tapekit.backends.native.functions import DEAR, FUNCTIONS, INLINE
from tapekit.backends.native.loops.fusion import IN_CACHE
from tapekit.backends.native.terms import Term, TermKind, ancestors

_ENDLESS = 2**30

_EXPONENTIAL = 0.9
"""The price of computing one again. It is a little less than that of a trip through memory."""


def choose_saved(
    needed: Collection[Term],
    stored: Collection[Term],
    shares: Mapping[Term, float],
    among: Container[Term],
) -> list[Term]:
    """The cheapest terms from which cheap work leads to all of `needed`: a minimum cut.

    A term that the replay has `stored` anyway costs half. An input costs its share of that,
    since other segments may read the same array. Only terms `among` these can be saved.
    """
    terms = [term for term in ancestors(needed) if term.kind is not TermKind.FILL]
    if not terms:
        return []
    prices = [term.size * shares.get(term, 1 if term in stored else 2) for term in terms]
    scale = min(64.0, _ENDLESS / 4 / (sum(prices) + 1))
    # Term k is the edge from vertex 2k to 2k + 1.
    entry = {term: 2 * k for k, term in enumerate(terms)}
    source, sink = 2 * len(terms), 2 * len(terms) + 1
    edges = {}
    for term, price in zip(terms, prices):
        edges[entry[term], entry[term] + 1] = 1 + int(scale * price) if term in among else _ENDLESS
        edges.update({(entry[x] + 1, entry[term]): _ENDLESS for x in term.operands if x in entry})
        if term.kind is TermKind.APPLY and term.data in INLINE and term.size > IN_CACHE:
            edges[source, entry[term]] = int(scale * _EXPONENTIAL * term.size)
        elif not _is_cheap(term, stored):
            edges[source, entry[term]] = _ENDLESS
        if term in needed:
            edges[entry[term] + 1, sink] = _ENDLESS
    ends = tuple(np.array(list(edges), np.int32).T)
    capacity = csr_array((np.array(list(edges.values()), np.int32), ends), (sink + 1, sink + 1))
    spare = (capacity - maximum_flow(capacity, source, sink).flow) > 0
    # Of equal cuts, the one nearest to the sink leaves the least to compute again.
    late = set(breadth_first_order(spare.T, sink, return_predecessors=False).tolist())
    return [term for term in terms if entry[term] not in late and entry[term] + 1 in late]


def _is_cheap(term: Term, stored: Collection[Term]) -> bool:
    if term.kind in (TermKind.INPUT, TermKind.CALL) or (term in stored and term.size <= IN_CACHE):
        return False
    if term.kind is TermKind.READ and term.operands[0].kind is TermKind.PATCH:
        # A few sensors must not have the whole field computed again.
        return 8 * term.size > term.operands[0].size
    if term.kind is TermKind.PATCH:
        return term.window is not None and term.window.is_injective
    return term.kind is not TermKind.APPLY or FUNCTIONS[term.data].cost < DEAR
