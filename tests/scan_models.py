"""Models with scans. Each takes `scan` and a vector of 5, and gives a vector."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy
import scipy.sparse

import tapekit as tk
import tapekit.numpy as np
from tapekit.scipy import sparse
from tapekit.trees import flatten

MODELS = {}
POINT, ELSEWHERE = numpy.array([0.3, 0.8, 0.5, 1.1, 0.7]), numpy.array([0.6, 0.4, 0.9, 0.7, 1.2])
TABLE = numpy.random.default_rng(0).uniform(0.1, 1, (7, 5))


def python_scan(step, init, xs=None, length=None, reverse=False):
    """The loop that a scan stands for."""

    def copied(tree):
        leaves, structure = flatten(tree, fixes_integers=False)
        return [np.array(x) if np.ndim(x) else x for x in leaves], structure

    (rows, of_x), ys = copied(xs), {}
    for k in range(len(rows[0]) if rows else length)[:: -1 if reverse else 1]:
        leaves, of_carry = copied(init)
        init, y = step(of_carry.rebuild(leaves), of_x.rebuild(x[k] for x in rows))
        ys[k], of_y = copied(y)
    return init, of_y.rebuild(map(np.stack, zip(*[ys[k] for k in sorted(ys)])))


def recorded(model, scan=tk.scan, point=POINT, is_scalar=True, **checkpointing):
    with tk.push_tape() as tape:
        if checkpointing:
            tape.enable_checkpointing(**checkpointing)
        control = tk.Control(m := tk.array(point))
        result = model(scan, m)
        return tk.ReducedFunctional(np.sum(np.sin(result)) if is_scalar else result, control)


def model(function):
    MODELS[function.__name__] = function
    return function


@model
def closed_over(scan, m):
    def step(u, _):
        return u + 0.1 * np.exp(m) * (np.roll(u, 1) - u) * np.sin(u), None

    return scan(step, TABLE[0], length=9)[0]


@model
def collected(scan, m):
    last, (sums, states) = scan(lambda u, x: (np.tanh(u * x + m), (np.sum(u**2), u)), m, TABLE)
    return np.concatenate([last, sums, states[3] * states[-1]])


@model
def over_controls(scan, m):
    return scan(lambda c, x: (np.sin(c + x[0]) * x[1],) * 2, 0, (m, m**2), reverse=True)[1]


@model
def lagged(scan, m):
    """The tangent reaches a further carry in each turn, and one carry loses its own."""

    def step(carry, _):
        a, b, c, d = carry
        return (np.cos(c) + m, a * d, b * b, np.ones(5)), None

    return sum(scan(step, (TABLE[0], TABLE[1], TABLE[2], m), length=6)[0])


@model
def swapped(scan, m):
    def step(carry, x):
        old, u, same, twin = carry
        new = 2 * u - old + 0.1 * m * np.sin(u * twin)
        return (u, new, same, new), (x, same, 2.0)

    last, (xs, sames, twos) = scan(step, (m, m, m * m, m), TABLE * m)
    return sum(last) + xs[2] * sames[4] * twos[1]


@model
def rotated(scan, m):
    a, b, c = scan(lambda s, _: ((s[1], s[2], 0.5 * s[0]), None), (m, m**2, m**3), length=8)[0]
    return a + 2 * b * c


@model
def in_place(scan, m):
    def step(u, x):
        u[1:-1] += 0.2 * m[1:-1] * (u[2:] - u[:-2]) ** 2
        u[0] = u[1] * x[0]
        x *= 2
        u[-1] *= x[1]
        return u, u

    start = m * m
    last, states = scan(step, start, TABLE)
    return last * start + states[2]


@model
def indexed(scan, m):
    pulse, table = np.asarray(TABLE[0]), np.asarray(TABLE)

    def step(carry, i):
        u, n = carry
        u[i] = u[i - 1] * m[i] + pulse[i] * u[n % 5]
        return (u * np.cos(0.1 * n * m), n + 2), u[i] * table[i, n % 5]

    (u, n), ys = scan(step, (m, 0), numpy.array([1, 3, 0, 4, 3, 2]))
    assert n == 12
    return np.concatenate([u, ys])


@model
def by_rows(scan, m):
    table = np.asarray(TABLE)

    def step(U, i):
        U[i + 1] = np.sin(U[i] * table[i])
        U[i] += m * U[i + 1]
        U[i, 1:] *= np.asarray(TABLE)[i][1:]
        U[i, 0] = U[i][2] * U[2, i]
        return U, None

    return scan(step, TABLE[:4] * m, np.arange(3))[0].sum(axis=0)


class State(NamedTuple):
    u: numpy.ndarray
    count: int


@dataclass
class Forcing:
    load: numpy.ndarray
    unit: str = "N"


@model
def named(scan, m):
    def step(state, x):
        u = state.u * np.cos(x["forcing"].load) + x["time"] / (1 + state.count)
        return State(u, state.count + 1), {"energy": u @ u}

    last, ys = scan(step, State(m, 0), {"forcing": Forcing(TABLE * m), "time": np.arange(7.0)})
    return last.u * ys["energy"][2:]


@model
def nested(scan, m):
    def step(carry, x):
        u, p = carry

        def sweep(p, _):
            p[1:-1] = (p[2:] + p[:-2] - np.cos(u[1:-1] + p[1:-1])) / 2
            return p, p[2]

        p, middles = scan(sweep, p, length=4)
        return (u - 0.1 * m * p + x * middles[1], p), None

    return sum(scan(step, (m, np.zeros(5)), TABLE[:3])[0])


@model
def thomas(scan, m):
    def down(last, row):
        pivot = row[1] - row[0] * last[0]
        return ((row[2] / pivot, (row[3] - row[0] * last[1]) / pivot),) * 2

    def step(u, _):
        rows = scan(down, (0.0, 0.0), (-m[:-1], 1 + m[:-1] + m[1:], -m[1:], u))[1]
        return scan(lambda x, row: (row[1] - row[0] * x,) * 2, 0.0, rows, reverse=True)[1], None

    return scan(step, TABLE[0, :4], length=3)[0]


@model
def in_a_python_loop(scan, m):
    u = m
    for _ in range(4):

        def step(u, x):
            for _ in range(4):
                u = u + 0.1 * np.sin(np.roll(u, 1) * m) * x
            return u, None

        u = np.sin(scan(step, u, TABLE[:3, 0])[0])
    return u


@model
def with_a_clock(scan, m):
    def step(carry, _):
        u, t, is_on = carry
        return (np.where(is_on, u * np.cos(t * m), u + m), t + 0.25, t < 0.6), t

    (u, t, _), times = scan(step, (m, 0, True), length=6)
    assert float(t) == 1.5 and times.tolist() == [0, 0.25, 0.5, 0.75, 1, 1.25]
    return u


@model
def complex_carry(scan, m):
    last, ys = scan(lambda z, x: (z * np.exp(1j * m * x) + 0.1 * z * np.conj(z), z), m, TABLE)
    return last.real * ys[3].imag


@model
def with_a_matrix(scan, m):
    A = scipy.sparse.csr_array(numpy.triu(TABLE[:5]))
    return scan(lambda u, _: (np.sin(A @ u) * m, None), m, length=5)[0]


@model
def with_solves(scan, m):
    fixed = sparse.linalg.splu(sparse.diags([-m[1:], 3 + m, -m[1:]], [-1, 0, 1], format="csc"))

    def step(u, x):
        moving = sparse.diags([-x[1:], 3 + u**2, -x[1:]], [-1, 0, 1], format="csc")
        u = fixed.solve(u + x) + sparse.linalg.spsolve(moving, m)
        return np.linalg.solve(4 * np.eye(5) + np.outer(u, m), u) + u, None

    return scan(step, m, TABLE[:4])[0]


@model
def with_one_factor(scan, m):
    factor = sparse.linalg.splu(sparse.diags([-m[1:], 3 + m, -m[1:]], [-1, 0, 1], format="csc"))

    def step(u, x):
        for _ in range(2):
            u = np.sin(factor.solve(u * u + x) + m) * 2
        return u, None

    return scan(step, m, numpy.tile(TABLE, (3, 1)))[0]


@model
def with_roots(scan, m):
    def step(old, x):
        return tk.solve_nonlinear(lambda u: u - old + 0.3 * m * u**3 - x, old), None

    return scan(step, TABLE[0], TABLE[:3])[0]


@model
def in_a_residual(scan, m):
    def residual(u):
        return scan(lambda v, x: (v + 0.1 * x * m * np.sin(v), None), u, TABLE[:3])[0] - m

    return tk.solve_nonlinear(residual, numpy.ones(5))


@model
def over_shots(scan, m):
    with tk.push_tape():
        a, data = tk.array(POINT), tk.array(TABLE[0])
        controls = [tk.Control(a), tk.Control(data)]
        misfit = tk.ReducedFunctional(np.sum((np.sin(a) - data) ** 4), controls)
    total, each = scan(lambda J, d: (J + (j := misfit([m, d])), j), 0.0, TABLE[:4])
    return total * each


@model
def descent(scan, m):
    slope = tk.grad(lambda u, x: np.sum(np.cos(u * x) * m))
    return scan(lambda u, x: (u - 0.3 * slope(u, x), None), m, TABLE[:3])[0]
