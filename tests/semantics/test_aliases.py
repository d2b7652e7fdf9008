"""What shares memory in NumPy does so on the tape: arrays without axes, and memory order."""

import copy
import pickle

import numpy as np
import pytest
import scipy.linalg
from plainly import agrees, record

import tapekit as tk
import tapekit.numpy as tnp
import tapekit.scipy.linalg
import tapekit.scipy.sparse
from tapekit.errors import UnsupportedError


def expressions(text):
    return text.strip().replace("\n", "; ").split("; ")


def add(total, term):
    total += term


WITHOUT_AXES = """
np.zeros(()); np.array(2.0); np.ones((), float); np.full((), 2.0); np.full((), s); np.empty(()) * 0
np.array(s); np.asarray(s); np.asanyarray(s); np.copy(s); np.zeros_like(s); np.full_like(s, s)
np.ones_like(2.0); np.where(s > 0, s, 0); np.where(True, 1.0, 2.0); np.select([s > 0], [s])
np.tensordot(u, u, 1); np.cov(u); u[..., 0]; u[-1, ...]; u.reshape(2, 2)[1, ..., 0]; u[1:][..., 1]
u[:1].reshape(()); u[2:3].squeeze(); np.squeeze(u[None, 3:]); s[...]; np.ones(2)[..., 0]
z; z.T; z[...]; z.reshape(()); z.squeeze(); np.asarray(z); z.real; z.view(); z[None][..., 0]
z.copy(); copy.copy(z); copy.deepcopy(z); z.astype(float); np.array(z); np.array(2.0).copy()
s; u[0]; u.sum(); z[()]; +z; z + 0; z.sum(); np.mean(z); np.max(z); np.clip(z, -9, 9); s.copy()
copy.deepcopy(s); s.astype(float); s.T; u[..., 0][()]; u @ u; np.einsum("i,i", u, u); z.flat[0]
np.array(2.0)[()]; np.array(2.0) + 1; np.dot(z, 1.0); np.round(z, 9) * 0; np.sum(np.array(2.0))
z[None]; z.reshape(1, 1); z.ravel(); np.atleast_1d(z); np.atleast_2d(z, s)[0]; np.expand_dims(z, 0)
np.atleast_1d(u[..., -1]); np.atleast_1d(s); s[None]; z.flatten(); np.array(z, ndmin=1, copy=None)
"""


@pytest.mark.parametrize("text", expressions(WITHOUT_AXES))
def test_a_write_reaches_the_names_that_it_reaches_in_numpy(text):
    def model(x, np):
        u, s, z = x**2, x[0] * x[1] + 1, np.array(x[2] * x[3])
        made = eval(text, {"np": np, "copy": copy, "u": u, "s": s, "z": z})
        add(made, x[0] ** 2)
        before = 1 * made
        z *= x[1]
        u += x[3]
        add(made, 1.0)
        return np.hstack([u, s, z, np.ravel(before), np.ravel(made), isinstance(made, np.ndarray)])

    agrees(model)


@pytest.mark.parametrize(
    "write",
    expressions("""
    z[...] = x[0]; z[()] = x[0] * z; z[...] = 3; z.fill(x[1]); np.copyto(z, x[2]); z[z > 0] = x[3]
    np.multiply(z, x[0], out=z); np.sum(x, out=z); z.flat = x[1]; z[None] = x[:1]; z **= 2
    np.add.at(z, (), x[0]); np.putmask(z, z > 0, x[1]); z.real = x[0]; np.exp(1.0, out=z)
    """),
)
@pytest.mark.parametrize("start", ["np.array(2.0)", "np.array(x[2])", "(x**2)[..., 1]"])
def test_every_write_into_an_array_without_axes(start, write):
    def model(x, np):
        z = eval(start)
        before, wide = z[()], np.broadcast_to(z, 2)
        exec(write.strip())
        return np.hstack([before, z, wide]) * x[3]

    def without_views(x, np):
        z = eval(start)
        exec(write.strip())
        return z * x

    agrees(model)
    agrees(without_views)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_an_accumulator_in_every_sweep(is_checkpointed):
    with tk.push_tape() as tape:
        if is_checkpointed:
            tape.enable_checkpointing(memory=400)
        x = tk.array([0.0, 0.0])
        control, total, u = tk.Control(x), tnp.zeros(()), x + 1
        for _ in tape.timestepper(range(3)):
            add(u[..., 0], x[1])
            add(total, u[0] ** 2)
        f = tk.ReducedFunctional(total, control)
    slopes = np.array([[1, 1], [1, 2], [1, 3]])
    values = 1 + slopes @ [0.5, 2]
    assert f([0.5, 2]) == pytest.approx(values @ values)
    assert f.derivative() == pytest.approx(2 * values @ slopes)
    assert f.tlm([1, 0]) == pytest.approx(2 * values.sum())
    assert f.hessian([0, 1]) == pytest.approx(2 * slopes.T @ slopes[:, 1])


def test_an_array_without_axes_costs_no_more_blocks_than_a_scalar():
    def blocks(start):
        with tk.push_tape() as tape:
            x, total = tk.array(2.0), start
            for _ in range(3):
                total += tnp.asarray(x) ** 2
        return len(tape.get_blocks())

    assert blocks(tnp.zeros(())) == blocks(0.0) == 6


def test_an_array_without_axes_is_a_control():
    early = tnp.asarray(scalar := tk.array(3.0))
    with tk.push_tape():
        z = tnp.array(2.0)
        controls = [tk.Control(z), tk.Control(scalar)]
        add(np.atleast_1d(z), early)
        f = tk.ReducedFunctional(z**2, controls)
    assert (f([1.0, 4.0]), *f.derivative()) == (25, 10, 10)


def test_a_constant_without_axes_shares_its_memory():
    plain, buffer = np.zeros(()), tnp.zeros(())
    add(tnp.asarray(plain), 1)
    add(np.asarray(buffer), 2)
    add(loaded := pickle.loads(pickle.dumps(buffer)), 1)
    assert (plain, buffer, loaded) == (1, 2, 3)
    with tk.push_tape(), pytest.raises(UnsupportedError, match="shares this array's memory"):
        add(tnp.asarray(plain), tk.array(1.0))


def test_memory_that_another_object_owns_takes_no_taped_value():
    memory = bytearray(16)
    with tk.push_tape(), pytest.raises(UnsupportedError, match="shares this array's memory"):
        tnp.frombuffer(memory)[0] = tk.array(1.0)


def test_the_transpose_of_a_vector_does_not_reshape_it():
    def model(x):
        column = x.T
        column.shape = 2, 1

    with pytest.raises(UnsupportedError, match=r"transposed\. Write x = x\.reshape"):
        record(model, [1.0, 2.0])


MATRICES = """
a[:, [0, 2]]; a[[0, 2]]; f[[0, 2]]; a[:, a[0] > -9]; a[:, np.argsort(a[0])]; t[:, [1, 0], [0, 1]]
t[..., [1, 0]]; a[np.ix_([0, 1], [1, 2])]; a[0][np.array([[0, 1], [2, 0]]).T]; 2 * a[:, [0, 2]]
np.pad(a, 1); np.pad(f, 1); np.pad(f, 1, "edge"); np.pad(f[1:, 1:], 1); np.roll(f, 1, 0)
np.einsum("ij,jk->ki", a, a); np.einsum("ij,jk", f, f); np.einsum("ijk,k->ji", t, a[0, :2])
np.dot(f, f); f.dot(a); np.cross(a, f); np.cross(t.T[..., [0, 1, 1]], a[0], axisc=0); np.sort(f)
np.linalg.solve(a, f); np.linalg.cholesky(a @ f); np.linalg.pinv(f); np.linalg.qr(a)[0]
np.gradient(f)[0]; np.max(t.T, 1); np.fft.rfft(f).real; np.insert(f, 1, 0, 0); np.where(f > 0, f, 0)
np.linalg.slogdet(np.stack([a, f]))[1]; np.concatenate([f, f]); np.cumsum(f, 0); np.polyval(a[0], f)
linalg.solve(a, f); linalg.inv(a); linalg.cholesky(a @ f); linalg.solve_triangular(a, f)
"""


@pytest.mark.parametrize("text", expressions(MATRICES))
def test_ravel_is_a_view_where_it_is_one_in_numpy(text):
    def model(x, np):
        a = np.outer(x[:3], x[1:]) + np.diag([3.0, 4, 5])
        t = np.outer(x, [1, 2, 3]).reshape(3, 2, 2)
        linalg = tapekit.scipy.linalg if np is tnp else scipy.linalg
        made = eval(text, {"np": np, "linalg": linalg, "a": a, "f": a.T, "t": t})
        made.ravel()[0] += x[0]
        made.T.reshape(-1)[-1] += x[1]
        return made.ravel("K")

    agrees(model)


def test_a_write_without_axes_while_recording_is_off_makes_a_constant():
    with tk.push_tape():
        x = tk.array(2.0)
        z = tnp.array(x**2)
        before = 1 * z
        with tk.stop_annotating():
            add(z, 1.0)
        f = tk.ReducedFunctional(before + z * x, tk.Control(x))
    assert (f(3.0), f.derivative()) == (9 + 5 * 3, 6 + 5)


DENSE = """
A.toarray(); A.toarray(order="F"); A.toarray(order="C"); A.T.toarray(); A.todense()
A + d; d + A; A.T + d; A + d.T; d.T + A; A - d; A - d.T; d.T - A; A @ d.T; d @ A
"""


@pytest.mark.parametrize("format", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
def test_dense_results_of_a_sparse_matrix_have_scipys_memory_order(format):
    def model(x, np):
        d = x.reshape(2, 2)
        A = getattr(tapekit.scipy.sparse, f"{format}_array")(d * d)
        results = [eval(text, {"A": A, "d": d}) for text in expressions(DENSE)]
        for result in results:
            result.reshape(-1)[::3] += x[0]  # It is a view only in C order.
        return np.stack(results)

    agrees(model)


def test_a_loop_over_flat_sees_its_own_writes():
    def model(x, np):
        grid, seen = (x * x).reshape(2, 2).T, []
        for entry in grid.flat:
            seen.append(entry)
            grid[1, 1] += entry
        entries = grid.flat
        return np.array([*seen, next(entries), next(entries)])

    agrees(model)
