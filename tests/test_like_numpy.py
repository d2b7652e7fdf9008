"""Corners of NumPy's behaviour: each expression gives what it gives on plain arrays, or raises so.

The checker covers derivatives. These cover values that it does not draw (ties, NaN, infinities,
integers, masks), rare keywords, and errors.
"""

import warnings

import numpy as np
import pytest

import tapekit as tk
import tapekit.numpy
from tapekit.errors import UnsupportedError

VALUES = {
    "a": np.array([[0.5, -2.0, 3.0], [3.0, 0.0, -1.5]]),
    "v": np.array([2.0, -1.0, 2.0, 0.0]),
    "t": np.arange(24.0).reshape(2, 3, 4) % 7,
    "h": np.array([[1.0, np.nan, 2.0], [np.inf, -np.inf, 0.0], [np.nan] * 3]),
}
# Each line may use the values above, `m = a > 0`, `i = a.astype(int)`, `s = v[0]` and `z`.
EXPRESSIONS = """
    np.sum(m), np.sum(i, 0), np.mean(i), np.prod(i), np.prod(m), np.max(m), np.min(i, 1), m.std()
    np.cumsum(m), np.cumprod(i, 1), np.cumprod(m), np.median(i), np.ptp(i), np.diff(i), m @ m.T
    np.sum(a, dtype=int), np.sum(a, dtype=complex), np.mean(m, dtype=float), np.sum(s, -1)
    np.sum(a, axis=np.int64(1)), np.sum(m, where=m), np.prod(a[:0], 0), np.prod(i[:0])
    np.max(h, 1), np.min(h, 0), np.nanmax(h, 1), np.nanmin(h, 0), np.sort(h), np.argmax(h, 1)
    np.median(h, 1), np.median(h[1]), np.nansum(h, 1), np.nanmean(h, 1), np.nanvar(h, 1)
    np.median(np.append(v, np.inf)[2:]), np.quantile(h[0], 0.1), np.nan_to_num(h)
    np.nanmedian(h, 1), np.nanquantile(h[::2], [0.2, 1], 1), np.nanpercentile(h[0], 30)
    np.clip(h, -1, 1), np.clip(a, 1, -1), np.clip(i, 0, 1), np.clip(a, None, None), i.clip(0.5)
    np.max(a[:0], initial=-1), np.max(a[:0], 1), np.min(t, (0, 2)), np.max(t.T, (0, 1))
    np.max(a, 0, None, True), np.any(a, 0, None, True), np.std(a, 0, None, None, 1, True)
    np.argmax(a, 1, keepdims=True), np.take(a, [5], None, None, "clip"), np.argsort(a, None)
    np.all(a), np.any(a[:0]), np.all(t, (0, 1)), np.any(a, where=[True, False, False])
    [f([1.0, 2, 3], where=m[0]) for f in (np.sum, np.prod, np.mean, np.var, np.any, np.all)]
    np.max([1.0, 2, 3], where=m[1], initial=0), np.nansum([1.0, np.nan, 3], where=m[0])
    np.max(a[:0])
    np.max(a, where=m)
    np.sum(a, 2)
    np.sum(a, (0, 0))
    np.sort(s)
    np.argmax(a[:0])
    np.average(a, weights=[1, 2, 3])
    np.average(v, weights=[1, -1, 0, 0])
    np.quantile(a, 1.5)
    np.linalg.norm(t, 1)
    np.linalg.norm(v, "fro")
    np.linalg.norm(a, 3)
    np.linalg.norm(i), np.linalg.norm(z, 1), np.linalg.norm(s), np.linalg.norm(v, keepdims=True)
    np.hypot.reduce(v[1:2]), np.logical_or.reduce(a[:0]), np.subtract.reduce(t, 2)
    np.pad(i, 1), np.pad(m, 1, "edge"), np.pad(i, 1, "mean"), np.pad(i, 2, "linear_ramp")
    np.pad(v, 0), np.pad(s, 1), np.pad(v[:1], 3, "reflect"), np.pad(v[:0], 2), np.pad(z, 1)
    np.pad(v, (1, 2), constant_values=(np.nan, 7)), np.pad(a, [(1,), (2,)]), np.pad(v, 9, "wrap")
    np.pad(v, -1)
    np.pad(v, 1.5)
    np.pad(v, 1, "mirror")
    np.pad(v, 1, "edge", constant_values=1)
    np.pad(v[:0], 1, "edge")
    np.pad(a, (1, 2, 3))
    np.concatenate([a, v])
    np.concatenate([s, s])
    np.concatenate([a, a], dtype=int)
    np.concatenate(t), np.stack(t, 1), np.hstack(t), np.vstack(a), np.concatenate([i, m, z])
    np.hstack([s, 1, v, [2, s]]), np.vstack([v, range(4)]), np.append(v, s), np.append([], v)
    np.stack([a, a.T])
    np.block([[a], v])
    np.block([s, v]), np.block([[a], [a]]), np.block(a), np.block([t, t]), np.block([[[s]]])
    np.split(v, 3)
    np.vsplit(v, 2)
    np.split(v, [], 0), np.array_split(v, 6), np.split(a, indices_or_sections=[-1], axis=-1)
    np.reshape(a, (4, -1))
    np.reshape(a, 6, "K")
    np.reshape(a.T, 6, copy=False)
    a.reshape([3, 2]), a.reshape(np.array([3, 2]), order="F"), s.reshape(1, 1), v[:1].reshape(())
    a.transpose(None), a.transpose([1, 0]), v.transpose(0), s.T, s.ravel(), s.squeeze(), s.copy()
    np.squeeze(a, 0)
    np.broadcast_to(v, (3,))
    np.fliplr(v)
    np.diag(t)
    np.diagonal(v)
    np.diagonal(a, 7), np.diagonal(t, -1, -1, 0), np.trace(i), np.diag(m[0]), np.tril(v), np.triu(i)
    np.tile(v, 0), np.tile(s, (2, 2)), np.repeat(s, 2), np.repeat(a, 0, 1), np.repeat(v, [2])
    np.repeat(v, m.sum()), np.roll(v, np.argmin(v)), np.roll(a, (1, 1)), np.roll(a, 1, (0, 1))
    np.repeat(v, -1)
    np.delete(v, v > 0), np.delete(v, []), np.insert(v, np.argmin(v), s), np.insert(a, 1, 5, 1)
    np.take(v, [4])
    np.take(v, a)
    np.take(v, []), np.take(v, [True, False]), np.take(s, 0), np.take_along_axis(a, i[0] % 6, None)
    np.choose(i, [a, a])
    np.choose(i, [a, -a], mode="clip"), np.choose(i, [1.0, s], mode="wrap"), np.choose([1, 0, 1], a)
    np.where(m, 1, 2), np.where(m, i, 0.5), np.where(s, v, 0), np.where(True, s, 1), np.where(a)
    np.where(m, a)
    np.select([m, ~m], [1, 2]), np.piecewise(s, s > 0, [np.sin, 0]), np.piecewise(v, v > 0, [1])
    np.unique(v), np.unique(h), np.unique(i, return_inverse=True), np.unique(a[:0])
    np.trim_zeros(v), np.trim_zeros(0 * v), np.trim_zeros(v, "f"), np.count_nonzero(a)
    np.round(a * 10.26, -1), np.round(i), np.isclose(h, h, equal_nan=True), np.array_equal(a, v)
    np.searchsorted([0, 1], s), np.digitize(v, [3, 1, 0], True), np.isin(v, (2, 5)), np.sinc(i)
    np.bincount(i[0])
    np.bincount(v)
    np.bincount([0, 1], v)
    np.bincount(abs(i[0])), np.bincount(m[0], a[0]), np.histogram(v), np.histogram(0 * v, 2)
    np.einsum("ij,jk", a, a)
    np.einsum("i", a)
    np.einsum("ij->ii", a)
    np.einsum("...j->j", t)
    np.einsum(",", s, s), np.einsum("ij,ij", i, m), np.einsum("i,j,k", v, v, v), np.einsum("...", s)
    np.einsum("ij,kj,kl,l", a, a, a, [1, 2, 3]), np.einsum("i,i", v, v, dtype=complex)
    (a @ t).flags.c_contiguous, np.tensordot(t.T, a.T, 0).flags.c_contiguous
    np.dot(a, a)
    np.matmul(s, v)
    np.matmul(t, t)
    np.tensordot(a, a, 1)
    np.vdot(a, v)
    np.vecdot(a, v[:1])
    np.cross(v, v)
    np.dot(t, v), np.dot(v[:3], t), np.inner(t, t), np.kron(s, a), np.outer(a, s)
    np.dot(a, [1, 2, s])
    np.diff(s)
    np.diff(v, -1)
    np.diff(v, 7), np.diff(v, 0), np.ediff1d(s), np.gradient(i), np.gradient(v, [0, 1, 3, 4])
    np.gradient(v[:1])
    np.gradient(a, [1, 2], axis=1)
    np.gradient(t, 1, 2)
    np.trapezoid(v[:1]), np.trapezoid([1, 2, 3, 4], v), np.trapezoid(t, dx=[1, 2, 3])
    np.convolve(a, v)
    np.convolve(v, [])
    np.convolve(s, v), np.convolve(i[0], [1, 1]), np.correlate(z[0], z[1, :2], "full")
    np.interp(h, [0, 1, 2], [3, 4, 6]), np.interp(v, [0], [5]), np.interp(s, v[1:3], v[:2], 7, 8)
    np.interp(v, [-1, 0, 0, 2, 2], [1, 2, 3, 4, 5]), np.interp([0, 1], [0, 1], v[:2], -9, 9)
    np.interp(v, [0, 0, 1], [1, 2, 3])
    np.interp(v, [0, 1], [1])
    np.linspace(s, 3, 0), np.linspace(s, 3, 1, retstep=True), np.linspace(0, s, 5, dtype=int)
    np.linspace(s, 3, -1)
    np.geomspace(v, 1)
    np.polyval([], v), np.polyval(a, 2), np.polymul(v[::-1], v), np.polyder(v, 5), np.vander(v)
    np.poly(v), np.polydiv(v, v[:2]), np.polydiv(v[:2], v), np.i0(a)
    np.sign(z), np.angle(z), np.var(z), np.sort(z), np.max(z), np.round(z), np.cov(z), np.cov(v)
    a.astype(np.float32) / 1, (a / 3).astype("f4"), (z / 3).astype(np.complex64), m.astype("u1")
    a.astype(int, casting="safe")
    a.astype(float, "F").flags.f_contiguous, a.flat[[1, 2]], a.flat[4]
    np.dot(a.flat, a.T.flat), np.sum(a.flat), a.flat.copy(), list(a.T.flat), len(a.flat)
    np.full_like(a, s, shape=(2,)), np.full_like(i, 2.5), np.zeros_like(s), np.full_like(s, 3)
    np.meshgrid(a, s), np.meshgrid(v, [1, 2], v, sparse=True), np.atleast_2d(s, 1)
    np.ix_(m[0], i[1])
    np.put(v, [9], 1)
    np.put(v, [], []), np.put(v, [0, 1, 2], [7, 8]), np.put(v, 3, [5, 6]), np.put(a.T, 1, s), v, a
    np.putmask(v, [True], 1)
    np.copyto(v, z[0, 0])
    np.copyto(dst=v, src=1), np.copyto(a, [1, 2, 3], where=m), v, a
    np.fill_diagonal(v, 1)
    np.fill_diagonal(t[:, :2, :2], s), np.fill_diagonal(a, [7, 8, 9]), t, a
    np.add.at(v, [0, 0], 1), np.add.at(a, m, 1), np.add.at(t, (..., [1, 1]), s), v, a, t
    np.add.at(v, [4], 1)
    np.add.at(v, [0, 1], [1, 2, 3])
    np.nan_to_num(h, copy=False), h
    np.cumsum(v, out=v), np.max(a, 0, out=t[0, 0, :3]), np.einsum("ij->i", a, out=v[:2]), v, t
    np.add.reduce(a, out=v[:3]), np.sum(np.ones((2, 3)), 0, out=a[0]), v, a
    np.add(i, m, dtype=float), np.multiply(a, a, dtype=complex), np.divmod(v, 3, out=(None, v)), v
    np.less(a, 0, out=np.zeros((2, 3), bool)), np.argmax(a, 0, out=np.zeros(3, int))
    a + v
    np.add(a, 1, out=v[:3])
    np.add(z, 1, out=a)
    3 in a, 7 in a, v[v[0].astype(int)], v[np.array(1)], v[[i[0, 0], i[1, 0]]], i.tolist()
    setattr(a, "flat", v), v.__setitem__(slice(2), z[0, :2]), a, v
    np.diagonal(a).fill(0)
    np.broadcast_to(v, (2, 4)).fill(0)
    np.tile(v, 2).fill(0), np.diag(v).fill(0), np.pad(v, 1).fill(0), np.roll(v, 0).fill(0), v
"""


def evaluate(expression, make):
    names = {name: make(value) for name, value in VALUES.items()}
    a, v = names["a"], names["v"]
    names.update(np=np, m=a > 0, i=a.astype(int), s=v[0], z=a + 1j * a[::-1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return eval(expression, names)


def assert_same(found, expected):
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected) and len(found) == len(expected)
        for position, pair in enumerate(zip(found, expected)):
            try:
                assert_same(*pair)
            except AssertionError as error:
                error.add_note(f"at position {position}")
                raise
    elif expected is None:
        assert found is None
    else:
        found = np.asarray(found.value if isinstance(found, tk.Array) else found)
        expected = np.asarray(expected)
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
        np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("make", [tk.array, tapekit.numpy.array], ids=["taped", "constant"])
@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS.strip().split("\n")])
def test_expression(expression, make):
    try:
        expected = evaluate(expression, np.array)
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        with tk.push_tape(), pytest.raises(builtin) as raised:
            evaluate(expression, make)
        assert "no taped version" not in str(raised.value)
    else:
        with tk.push_tape():
            found = evaluate(expression, make)
        assert_same(found, expected)


@pytest.mark.parametrize(
    ("expression", "remedy"),
    [
        ("a.astype(object)", "x.value"),
        ("a.view(np.int64)", "x.astype"),
        ("np.pad(v, 1, lambda *_: None)", "np.concatenate"),
        ("np.histogram(v, 'auto')", "Give a number"),
        ("np.add.at(np.zeros(4), [0], s)", "tapekit.numpy"),
        ("np.copyto(np.zeros(4), v)", "tapekit.numpy"),
        ("np.full_like(np.zeros(4), s)", "tapekit.numpy"),
        ("np.add(a, 1, where=m)", "together with out="),
        ("v * np.array(['a'] * 4)", "Expected numbers"),
        ("np.copyto(s, 1)", "Give the name a new value"),
        ("(v[1:], setattr(v, 'shape', (2, 2)))", "x.reshape"),
        ("np.unique(a, axis=0)", "cannot be recorded with these arguments"),
    ],
)
def test_refusal(expression, remedy):
    with tk.push_tape(), pytest.raises(UnsupportedError, match=remedy):
        evaluate(expression, tk.array)
