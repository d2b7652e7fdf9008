"""The ways off the tape, and the guards on what steers a program."""

import cmath
import io
import logging
import math
import pickle
import re

import numpy as np
import pytest
import scipy.sparse as sp
from plainly import agrees, record
from scipy import interpolate, linalg, ndimage, special

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError, UnsupportedError

plain = np.ones(3)


def add_to_plain(x):
    total = np.zeros(3)
    total += x


def store(index, value):
    np.zeros(3)[index] = value


WAYS_OFF = [
    (lambda x: float(x[0]), r"float\(\)"),
    (lambda x: complex(x[0]), r"complex\(\)"),
    (lambda x: math.sin(x[0]), r"math\.sin .*np\.sin"),
    (lambda x: math.atan2(x[0], 1), r"math\.atan2 .*np\.arctan2"),
    (lambda x: cmath.exp(x[0]), r"cmath\.exp .*np\.exp"),
    (lambda x: math.fsum(x), r"math\.fsum"),
    (lambda x: tk.AdjFloat(x[0]), "Array"),
    (lambda x: np.float64(x[0]), r"np\.float64 .*Leave it out"),
    (lambda x: np.asarray(x), r"np\.asarray .*tapekit\.numpy\.asarray"),
    (lambda x: np.array([x[0], 1.0]), r"np\.array .*tapekit\.numpy\.array"),
    (lambda x: np.array([x[0], 1.0], dtype=object), r"np\.array "),
    (lambda x: np.full(3, x[0]), r"np\.full .*tapekit\.numpy\.full"),
    (lambda x: np.fromiter(x, float), r"tapekit\.numpy\.fromiter"),
    (lambda x: np.mean([x[0], x[1]]), r"np\.mean .*np\.stack"),
    (lambda x: np.sin([x[0], x[1]]), r"np\.sin .*np\.stack"),
    (lambda x: plain * [x[0], x[1], 1], r"np\.stack"),
    (lambda x: plain.dot(x), r"np\.dot"),
    (lambda x: np.vectorize(math.sin)(x), "plain array"),
    (lambda x: np.ma.ones(3) * x, "plain array"),
    (lambda x: np.ma.sqrt(x), "plain array"),
    (lambda x: x * np.ma.ones(3), "masked array"),
    (lambda x: x[0].item(), r"\.item\(\)"),
    (lambda x: x.tolist(), r"\.tolist\(\)"),
    (lambda x: x.tobytes(), r"\.tobytes\(\)"),
    (lambda x: x.ctypes, r"ndarray\.ctypes"),
    (lambda x: x.resize(2, 2), r"np\.resize"),
    (pickle.dumps, "Pickling"),
    (add_to_plain, r"plain ndarray.*tapekit\.numpy"),
    (lambda x: store(np.s_[:], x), r"plain ndarray.*tapekit\.numpy"),
    (lambda x: store([0, 1], x[0]), r"plain ndarray.*tapekit\.numpy"),
    (lambda x: store(0, x[0]), r"plain ndarray.*tapekit\.numpy"),
    (lambda x: np.sin(x, out=np.zeros(3)), "plain ndarray"),
    (lambda x: np.sum(x[None], axis=0, out=np.zeros(3)), "plain ndarray"),
    (lambda x: np.zeros(3).fill(x[0]), "taped value"),
    (lambda x: np.zeros_like(x, int).__setitem__(0, x[0]), "dtype=float"),
    (lambda x: np.roots(x), r"np\.roots has no taped version.*tapekit\.primitive"),
    (lambda x: special.struve(0, x), r"scipy\.special\.struve"),
    (lambda x: linalg.solve(np.eye(3), x), r"scipy\.linalg\.solve .*tapekit\.scipy\.linalg\.solve"),
    (lambda x: ndimage.gaussian_filter(x, 1), r"tapekit\.scipy\.ndimage\.gaussian_filter"),
    (lambda x: sp.diags(x), r"scipy\.sparse\.diags .*tapekit\.scipy\.sparse\.diags"),
    (lambda x: sp.csr_matrix(x[None]), r"tapekit\.scipy\.sparse\.csr_matrix"),
    (lambda x: sp.linalg.spsolve(sp.eye(3).tocsc(), x), r"tapekit\.scipy\.sparse\.linalg\.spsolve"),
    (lambda x: interpolate.CubicSpline([0, 1, 2], x), r"CubicSpline .*tapekit\.scipy\.interpolate"),
]


@pytest.mark.parametrize(("escape", "text"), WAYS_OFF, ids=[text for _, text in WAYS_OFF])
def test_a_way_off_the_tape_raises_with_the_remedy(escape, text):
    with tk.push_tape(), pytest.raises((UnsupportedError, ValueError, TypeError)) as caught:
        escape(tk.array([0.1, 0.2, 0.3]))
    # NumPy puts its own error in front of one that arises while it stores a single entry.
    error = caught.value.__cause__ or caught.value
    assert isinstance(error, UnsupportedError)
    assert re.search(text, str(error)), error


def test_outside_a_recording_it_converts_freely():
    with tk.push_tape():
        x = 2 * tk.array([1.0, 2.0])
    assert (float(x[0]), x[1].item(), math.sqrt(x[1]), x.tolist()) == (2, 4, 2, [2, 4])
    assert sp.diags(x).toarray().tolist() == [[2, 0], [0, 4]]
    assert linalg.norm(x) == math.sqrt(20)
    assert np.histogram(x, 2)[0].tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(x)).value.tolist() == [2, 4]


def test_the_ways_off_on_purpose():
    f = record(lambda x: x * tk.stop_gradient(x) + x * math.sqrt(x.value), 4.0)
    assert (f(3.0), f.derivative()) == (3 * 3 + 3 * 2, 3 + 2)


def test_printing_records_nothing(caplog):
    with tk.push_tape() as tape:
        x, s = tk.array([1.0, 2.5], name="x"), tk.array(0.125)
        assert (str(x), repr(x)) == ("[1.  2.5]", "Array([1. , 2.5], name='x')")
        assert f"{s:.2e} {s} {x}" == "1.25e-01 0.125 [1.  2.5]"
        assert "%g %d %5.2f %s" % (s, s, s, s) == "0.125 0  0.12 0.125"  # noqa: UP031
        assert np.array2string(x, separator=";") == "[1. ;2.5]"
        logging.getLogger(__name__).warning("misfit %.1f", s)
        np.savetxt(file := io.StringIO(), x, fmt="%g")
    assert (caplog.messages, file.getvalue()) == (["misfit 0.1"], "1\n2.5\n")
    assert not tape.get_blocks()


@pytest.mark.parametrize("make", [tk.array, tnp.array])
def test_plots_show_the_values_and_leave_no_guards(make):
    from matplotlib.figure import Figure

    grid = np.arange(12.0).reshape(3, 4)
    figure = Figure(figsize=(1, 1))
    axes, solid = figure.add_subplot(121), figure.add_subplot(122, projection="3d")
    with tk.push_tape():
        x, u = tk.array(grid), make(grid)
        control = tk.Control(u if make is tk.array else x)
        (line,) = axes.plot(u[0], u[1])
        image = axes.imshow(u, vmin=u.min(), vmax=u.max())
        axes.plot([u[0, 0], u[1, 1]]), axes.semilogy(u[1]), axes.axhline(u[1, 1])
        axes.contourf(u), axes.pcolormesh(u), axes.quiver(u, u), axes.hist(u[1])
        axes.scatter(u[0], u[1], c=u[2]), axes.fill_between(u[0], u[1]), axes.bar(u[0], u[1])
        axes.errorbar(u[0], u[1], u[2]), axes.set_xlim(u[0, 0], u[1, 1])
        axes.streamplot(np.arange(4), np.arange(3), u, u, density=0.1)
        axes.text(u[0, 1], u[1, 1], f"{u[0, 1]:.1f}"), solid.plot_surface(u, u**2, u**3)
        figure.savefig(io.BytesIO(), format="png")
        u[:] = 2 * control.control
        f = tk.ReducedFunctional(np.sum(u), control)
    assert np.array_equal(line.get_ydata(), grid[1]) and np.array_equal(image.get_array(), grid)
    assert f(-grid) == -2 * grid.sum()


# Guards


def test_a_flipped_branch_raises_with_file_and_line():
    def model(x):
        return x * x if x > 0 else -x

    f = record(model, 2.0)
    with pytest.raises(BranchError, match=rf"test_escapes\.py:{model.__code__.co_firstlineno + 1}"):
        f(-1.0)
    with pytest.raises(BranchError):
        f.derivative()
    assert (f(3.0), f.derivative()) == (9, 6)


def count_up(x, np):
    while x[0] < 1:
        x = x + 0.25
    return 2 * x


def scale_positives(x, np):
    x[x > 0] *= 2
    return x


def mark_in_plain_mask(x, np):
    mask = np.zeros(4, bool)
    mask[1:] = x[1:] < 0
    return x * mask


STEERED = [
    count_up,
    scale_positives,
    mark_in_plain_mask,
    lambda x, np: max(x[0], x[1]) * x,
    lambda x, np: np.array(sorted(x)),
    lambda x, np: x[x > 0],
    lambda x, np: x[: int(3 * x[0]) + 1],
    lambda x, np: x * math.floor(3 * x[0] + 2) * math.ceil(x[3]) * round(x[2]),
    lambda x, np: x * [1, 2, 3, 4][np.argmax(x)],
    lambda x, np: x * np.arange(4)[x > 0].sum(),
    lambda x, np: x * np.linspace(1, 2, 4)[x > 0].sum(),
    lambda x, np: x * len([0] * np.argmax(x)) * np.ones(np.argmax(x)).sum(),
    lambda x, np: x * np.packbits(x > 0),
    lambda x, np: np.vectorize(lambda a, b: a * b if a > 0 else b)(x, b=x[:2, None]),
    lambda x, np: x * float(x[0] > 0),
    lambda x, np: 2 * x if np.any(x[:2] > 0) and x[1] < 0 else -x,
]


@pytest.mark.parametrize("model", STEERED)
def test_what_steers_the_program_is_guarded(model):
    f = agrees(model, x0=[0.1, -0.7, 1.1, 0.5])
    with pytest.raises(BranchError, match=r"test_escapes\.py:\d+"):
        f([-0.9, 0.7, -1.1, 0.5])


def clip_in_parts(x, np):
    u = np.stack([x, x**2])
    u[u > 0.6] = x[3]
    u[0, x < 0] = 0
    u[:, x > 1] = -1
    u[x[:2] > 0, 1:] = 2 * x[0]
    return u


def move_the_peak(x, np):
    u = np.stack([x[:2], x[2:]])
    u[np.argmax(u[:, 0]), 1] = 5
    return u[np.argmin(u[:, 0])] * x[np.argmax(x)]


def read_a_row_before_a_write(x, np):
    u = x.reshape(2, 2).copy()
    row = u[np.argmax(u[:, 0])]
    u += row
    return u


def copy_a_row_that_was_in_place_when_recorded(x, np):
    u = x.reshape(2, 2).copy()
    u[1] = u[np.argmax(u[:, 0])]
    return u


@pytest.mark.parametrize(
    "model",
    [
        clip_in_parts,
        move_the_peak,
        read_a_row_before_a_write,
        copy_a_row_that_was_in_place_when_recorded,
    ],
)
def test_selections_are_made_again_without_a_guard(model):
    agrees(model, x1=[1.2, 0.4, -0.3, 0.9])


@pytest.mark.parametrize("written", ["row", "array"])
def test_a_row_that_a_taped_index_picks_is_a_view(written):
    def model(x, np):
        u = x.reshape(2, 2).copy()
        row = u[np.argmax(u[:, 0])]
        (row if written == "row" else u)[1] *= 3
        return 2 * (u if written == "row" else row)

    with pytest.raises(BranchError):
        agrees(model)([1.2, 0.4, -0.3, 0.9])
