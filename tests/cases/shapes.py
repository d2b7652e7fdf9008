"""Views, copies, joins, padding and creation."""

import numpy as np
from checker import between, case, positive
from numpy.lib.stride_tricks import sliding_window_view

import tapekit as tk


def described(a):
    text = np.result_type(a, 1.0), np.common_type(a), np.can_cast(a.dtype, float)
    numbers = np.shape(a), np.ndim(a), np.size(a), np.iscomplexobj(a), np.isrealobj(a)
    indices = np.diag_indices_from(a), np.tril_indices_from(a), np.triu_indices_from(a, 1)
    shares = [f(a, b) for f in (np.shares_memory, np.may_share_memory) for b in (a.T, a.copy())]
    np.can_cast(a, complex)
    return a * len(str(text)), numbers, indices, shares, np.einsum_path("ij,jk", a, a)[0][1]


def filled_like(a, b):
    made = np.empty_like(a)
    made[...] = b
    return made, np.zeros_like(a), np.ones_like(a, shape=(2,)), np.full_like(a, b)


def padded(mode, **options):
    widths = 1, ((0, 2), (1, 0)), (4, 7)
    return case(
        lambda a: [np.pad(a, w, mode, **options) for w in widths], (2, 3), name=f"pad {mode}"
    )


def frozen_square(a):
    return a * tk.stop_gradient(np.floor(a))


CASES = [
    case(described, (2, 2)),
    case(lambda a: (np.reshape(a, -1), np.reshape(a, (3, 2), "F"), a.reshape(1, 6)), (2, 3)),
    case(lambda a: [f(a, order) for f in (np.ravel, np.copy) for order in "CFAK"], (2, 3)),
    case(lambda a: (a.ravel(), a.flatten("F"), a.copy(), a.view(), a.T, a.transpose()), (2, 3)),
    case(lambda a: (np.transpose(a, (1, 2, 0)), a.transpose(2, 0, 1), a.mT), (2, 3, 2)),
    case(lambda a: (np.swapaxes(a, 0, 1), np.moveaxis(a, 0, -1), np.rollaxis(a, 2)), (2, 3, 2)),
    case(
        lambda a: (np.matrix_transpose(a), np.linalg.matrix_transpose(a), a.swapaxes(0, 1)), (2, 3)
    ),
    case(lambda a: (np.squeeze(a), a.squeeze(), np.expand_dims(a, (0, -1))), (2, 1, 3)),
    case(lambda a, b: (np.atleast_1d(a), np.atleast_2d(a, b), np.atleast_3d(b)), (3,), (2, 3)),
    case(lambda a: (np.flip(a), np.flip(a, ()), np.flipud(a), np.fliplr(a)), (2, 3)),
    case(lambda a: [np.rot90(a, k, axes) for k in range(4) for axes in ((0, 1), (1, 0))], (2, 3)),
    case(lambda a, b: (np.broadcast_to(a, (2, *a.shape)), np.broadcast_arrays(a, b)), (2, 1), (3,)),
    case(lambda a: (np.diagonal(a, 1), a.diagonal(-1, 2, 0), np.linalg.diagonal(a)), (2, 3, 3)),
    case(lambda a: (np.diag(a), np.diag(a, 1), np.diag(a, -5), np.diagflat(a, -1)), (2, 3)),
    case(lambda a: (np.diag(a), np.diag(a, 2), np.diag(a, -1)), (3,)),
    case(lambda a: (sliding_window_view(a, (2, 2)), sliding_window_view(a, 3, -1)), (3, 4)),
    case(
        lambda a: (np.split(a, 2), np.split(a, [1, 3, 2], 1), np.array_split(a, 3, axis=1)), (2, 4)
    ),
    case(lambda a: (np.vsplit(a, 2), np.hsplit(a, [1]), np.dsplit(a, 2), np.unstack(a)), (2, 2, 2)),
    case(lambda a, b: (np.concatenate([a, b]), np.concatenate((a, b), None)), (2, 3), (1, 3)),
    case(lambda a, b: (np.stack([a, b]), np.stack((a, b, a), -1)), (2, 3), (2, 3)),
    case(lambda a, b: np.stack([a, 2, b, a > 0]), (), ()),
    case(lambda a, b: [f([a, b]) for f in (np.hstack, np.vstack, np.dstack)], (3,), (3,)),
    case(lambda a, b: (np.column_stack([a, b]), np.hstack([b, b]), np.append(a, b)), (2,), (2, 3)),
    case(lambda a, b: np.block([[a, a.T @ a], [b, 1, 2]]), (2, 2), (2,)),
    case(
        lambda a, b: (np.insert(a, 1, b, 0), np.insert(a, [0, 2, 2], b)),
        (2, 3),
        (3,),
        skip="narrow",
    ),
    case(lambda a: (np.delete(a, 1), np.delete(a, [0, -1], 1), np.delete(a, np.s_[::2])), (2, 3)),
    case(lambda a: (np.resize(a, (3, 3)), np.tile(a, 2), np.tile(a, (2, 1, 2))), (2, 3)),
    case(lambda a: (np.repeat(a, 2), a.repeat(2, 0), np.repeat(a, [1, 0, 2], 1)), (2, 3)),
    case(lambda a: (np.roll(a, 1), np.roll(a, -4, 1), np.roll(a, (1, 2), (0, 1))), (2, 3)),
    case(lambda a: (np.roll(a, 2), np.roll(a, np.int64(-1), 0), np.roll(a, 5)), (5,)),
    case(lambda x, y: (np.meshgrid(x, y), np.meshgrid(x, y, indexing="ij")), (2,), (3,)),
    case(lambda x, y: np.meshgrid(x, y, sparse=True, copy=False), (2,), (3,)),
    case(lambda a: np.apply_along_axis(lambda v: np.outer(v, v), 0, a), (2, 3)),
    case(
        lambda a: (np.apply_along_axis(np.prod, 1, a), np.apply_over_axes(np.sum, a, [0])), (2, 3)
    ),
    *map(padded, ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp"]),
    *map(padded, ["maximum", "minimum", "median"]),
    padded("mean", stat_length=(1, 2)),
    padded("reflect", reflect_type="odd"),
    padded("symmetric", reflect_type="odd"),
    case(lambda a: np.pad(a, 2, constant_values=((1, 2), (3, 4))), (2, 3)),
    case(lambda a, b: np.pad(a, 1, constant_values=b), (2, 3), (), skip="alone"),
    case(lambda a, b: np.pad(a, 2, "linear_ramp", end_values=b), (3,), (2,), skip="alone"),
    case(lambda a: np.pad(a, 1, "empty")[1:-1], (3,)),
    case(filled_like, (2, 3), (3,), skip="alone 0-d"),
    case(lambda a: (a.astype(complex), np.astype(a, a.dtype, copy=False), a.astype(bool)), (2, 3)),
    case(lambda a: a * (3 * a).astype(int) + (a > 0).astype(float), (2, 3)),
    case(lambda a: a + 0 * a.astype(np.float32), (2, 3)),
    case(
        lambda a, b: (np.linspace(a, b, 4), np.linspace(a, b, 3, False, True, axis=-1)), (2,), (2,)
    ),
    case(lambda a, b: (np.logspace(a, 1, 3, base=b), np.geomspace(a, b, 4)), *[positive((2,))] * 2),
    case(lambda a, b: np.geomspace(a, b, 3, False), *[between(-2, -1, ())] * 2, skip="complex"),
    case(frozen_square, (2, 3), plain=lambda a: a * np.floor(a)),
]
