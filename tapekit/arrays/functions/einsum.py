"""`np.einsum`, as diagonals, sums and contractions of two arrays at a time."""

from __future__ import annotations

import sys
from collections import Counter
from functools import lru_cache
from string import ascii_letters
from typing import Any

import numpy as np

from tapekit.arrays.array import is_live
from tapekit.arrays.dispatch import call_plain
from tapekit.arrays.functions.shapes import square_diagonal
from tapekit.arrays.functions.support import cast, reshaped
from tapekit.arrays.lifting import lift
from tapekit.arrays.recording import record
from tapekit.arrays.registry import implements
from tapekit.errors import InputError
from tapekit.ir.types import Shape
from tapekit.ops.contraction import Labels, contraction
from tapekit.ops.indexing import hollow

Term = tuple[Any, Labels]

_LETTERS = sorted(ascii_letters)
_ELLIPSIS = 1000
"""The axes that an ellipsis stands for get the labels just below this."""


@implements(np.einsum, aliasing=True)
def einsum(*operands: Any, out: Any = None, **options: Any) -> Any:
    """With one array and no sum, the result is a view."""
    subscripts, *given = operands if isinstance(operands[0], str) else _as_text(operands)
    arrays = list(map(lift, given))
    if (len(arrays) > 1 or out is not None) and not any(map(is_live, [*arrays, out])):
        return call_plain(np.einsum, operands, {**options, "out": out})
    result = _einsum(subscripts, *arrays, **options)
    if out is None:
        return result
    np.copyto(out, result)
    return out


def _einsum(
    subscripts: str,
    *given: Any,
    optimize: Any = False,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Any:
    """The order of contractions is always optimised."""
    arrays = [cast(array, dtype) for array in given]
    labels, output = _parsed(subscripts, tuple(array.shape for array in arrays))
    if len(arrays) > 1 and all(array.dtype == bool for array in arrays):
        return _einsum(subscripts, *(1 * array for array in arrays)) != 0
    result = contract(list(zip(arrays, labels)), output)
    return np.copy(result, order) if order in ("C", "F") and len(arrays) > 1 else result


def _as_text(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """From the form in which a list of numbers follows each array."""

    def text(labels: Any) -> str:
        return "".join("..." if label is ... else _LETTERS[label] for label in labels)

    output = f"->{text(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(text, operands[1::2])) + output, *operands[:-1:2]


@lru_cache(maxsize=1024)
def _parsed(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[Labels], Labels]:
    # On arrays of one entry, NumPy checks the subscripts at no cost.
    rank = np.einsum(subscripts, *(np.zeros((1,) * len(shape)) for shape in shapes)).ndim

    def labels(text: str, ndim: int) -> Labels:
        before, _, after = text.partition("...")
        spanned = range(_ELLIPSIS - (ndim - len(before + after)), _ELLIPSIS)
        return (*map(ord, before), *spanned, *map(ord, after))

    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        once = [letter for letter, n in Counter(inputs).items() if n == 1 and letter.isalpha()]
        output = "..." + "".join(sorted(once))
    texts = zip(inputs.split(","), shapes)
    return [labels(text, len(shape)) for text, shape in texts], labels(output, rank)


def contract(terms: list[Term], output: Labels) -> Any:
    """The product of labelled arrays, summed over the labels that `output` lacks."""
    if any(a.dtype.char not in "dD" for a, _ in terms):  # Narrow constants would wrap around.
        dtype = np.result_type(*(a.dtype for a, _ in terms))
        terms = [(a if a.dtype.char in "dD" else cast(a, dtype), labels) for a, labels in terms]
    terms = _unbroadcast([_without_repeats(*term) for term in terms])
    terms = [
        _summed(term, _needed(terms[:i] + terms[i + 1 :], output)) for i, term in enumerate(terms)
    ]
    for pair in _path(tuple((a.shape, labels) for a, labels in terms), output):
        (a, left), (b, right) = (terms[i] for i in pair)
        terms = [term for i, term in enumerate(terms) if i not in pair]
        needed = _needed(terms, output)
        kept = tuple(i for i in dict.fromkeys(left + right) if i in needed) if terms else output
        terms.append((record(contraction((a.shape, b.shape), (left, right), kept), a, b), kept))
    ((result, labels),) = terms
    return np.transpose(result, [labels.index(label) for label in output])


def _needed(terms: list[Term], output: Labels) -> set[int]:
    return set(output).union(*(labels for _, labels in terms))


def _without_repeats(a: Any, labels: Labels) -> Term:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second = labels.index(label, first + 1)
            if a.shape[first] != a.shape[second]:
                raise InputError("einsum: the axes of a repeated subscript differ in length.")
            others = [other for i, other in enumerate(labels) if i not in (first, second)]
            return _without_repeats(square_diagonal(a, first, second, True), (*others, label))
    return a, labels


def _unbroadcast(terms: list[Term]) -> list[Term]:
    """Without the axes of length 1 that broadcast against others."""
    lengths: dict[int, int] = {}
    for a, labels in terms:
        for label, n in zip(labels, a.shape):
            if n != 1 and lengths.setdefault(label, n) != n:
                shapes = " ".join(str(array.shape) for array, _ in terms)
                raise InputError(f"einsum: the shapes {shapes} do not fit the subscripts.")
    result = []
    for a, labels in terms:
        kept = {label: n for label, n in zip(labels, a.shape) if n == lengths.get(label, 1)}
        result.append((reshaped(a, tuple(kept.values())), tuple(kept)))
    return result


def _summed(term: Term, needed: set[int]) -> Term:
    a, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    if not axes:
        return term
    return np.sum(a, axes), tuple(label for label in labels if label in needed)


@lru_cache(maxsize=1024)
def _path(terms: tuple[tuple[Shape, Labels], ...], output: Labels) -> list[tuple[int, ...]]:
    """Which two terms to contract next. Their product joins the end of the list."""
    if len(terms) > 2:
        small = {label: i for i, label in enumerate({i for _, labels in terms for i in labels})}
        lists = [x for shape, labels in terms for x in (hollow(shape), [small[i] for i in labels])]
        greedy = "greedy", sys.maxsize
        path = np.einsum_path(*lists, [small[i] for i in output], optimize=greedy)[0][1:]
        if all(len(pair) == 2 for pair in path):
            return path
    return [(0, 1)] * (len(terms) - 1)
