from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from plainly import agrees, record

import tapekit as tk
import tapekit.numpy as tnp
from tapekit.errors import BranchError, InputError, MissingRuleError, UnsupportedError

CUBE = {
    "vjp": lambda g, y, x: 3 * x**2 * g,
    "jvp": lambda t, y, x: 3 * x**2 * t,
    "hvp": lambda g, t, y, x: 6 * x * g * t,
}
X0, X1, V = np.array([1.0, 2, 3]), np.array([0.5, -1, 2]), np.array([1.0, -2, 0.5])


def cube(x):
    assert type(x) in (np.ndarray, np.float64)
    return x**3


def same_in_all_sweeps(ours, composed, x0=X0, x1=X1, v=V):
    f, g = record(ours, x0), record(composed, x0)
    assert f(x1) == pytest.approx(g(x1))
    assert f.derivative() == pytest.approx(g.derivative())
    assert f.tlm(v) == pytest.approx(g.tlm(v))
    assert f.hessian(v) == pytest.approx(g.hessian(v))
    assert f.jacobian() == pytest.approx(g.jacobian())
    assert f.jacobian(sparse=True).toarray() == pytest.approx(g.jacobian(sparse=True).toarray())


@pytest.mark.parametrize("batched", [False, True])
def test_one_input_and_output(batched):
    ranks = set()

    def noting(rule):
        return lambda d, y, x: (ranks.add(d.ndim - x.ndim), rule(d, y, x))[1]

    rules = {**CUBE, "vjp": noting(CUBE["vjp"]), "jvp": noting(CUBE["jvp"])}
    ours = tk.primitive(batched=batched, **rules)(cube)
    same_in_all_sweeps(lambda x: np.sin(ours(2 * x)), lambda x: np.sin((2 * x) ** 3))
    same_in_all_sweeps(lambda x: ours(x[0] * x[1]), lambda x: (x[0] * x[1]) ** 3)
    assert ranks == {int(batched)}
    assert ours.__name__ == "cube"


def test_several_inputs_outputs_and_settings():
    def function(a, count, b, *, shift):
        assert type(count) is int
        return count * np.outer(a, b), a @ a + shift, 7

    ours = tk.primitive(
        function,
        vjp=lambda g, y, a, n, b, shift: (n * g[0] @ b + 2 * g[1] * a, None, n * a @ g[0]),
        jvp=lambda t, y, a, n, b, shift: (
            n * (np.outer(t[0], b) + np.outer(a, t[2])),
            2 * a @ t[0],
            None,
        ),
        hvp=lambda g, t, y, a, n, b, shift: (n * g[0] @ t[2] + 2 * g[1] * t[0], 0, n * t[0] @ g[0]),
    )

    def model(call, b):
        def run(x):
            matrix, square, count = call(x, 3, b(x), shift=0.5)
            assert np.shape(square) == () and np.result_type(count).kind == "i"
            return np.sin(matrix) * square * count

        return run

    for b in (lambda x: np.cos(x[:2]), lambda x: [x[0], 2], lambda x: [1, 2]):
        same_in_all_sweeps(model(ours, b), model(function, b))


def test_complex_values_and_mixed_outputs():
    ours = tk.primitive(
        lambda x: (np.exp(1j * x), x**2),
        vjp=lambda g, y, x: 1j * y[0] * g[0] + 2 * x * g[1],
        jvp=lambda t, y, x: (1j * y[0] * t, 2 * x * t),
        hvp=lambda g, t, y, x: (2 * g[1] - y[0] * g[0]) * t,
    )

    def combined(z, square):
        return (z * z * (1 + 2j)).imag * square

    same_in_all_sweeps(lambda x: combined(*ours(x)), lambda x: combined(np.exp(1j * x), x**2))


def test_it_runs_once_for_each_point_and_is_one_block():
    calls = []
    ours = tk.primitive(lambda x: calls.append(1) or x**3, name="solver", **CUBE)
    f = record(ours, X0)
    f.derivative(), f.hessian(V), f(X1), f.tlm(V)
    assert len(calls) == 2
    assert len(f.tape.get_blocks()) == 1


def test_plain_input_gives_the_plain_result():
    ours = tk.primitive(cube, **CUBE)
    assert type(ours(X0)) is np.ndarray
    assert ours(tk.array(X0)).value.tolist() == ours([1, 2, 3]).tolist() == [1, 8, 27]


def test_a_solver_that_overwrites_its_input_and_reuses_its_output():
    work = np.empty(4)

    def solver(x):
        x *= 2
        return np.square(x, out=work)

    def rule(d, y, x):
        d *= 8 * x
        x[:] = y[:] = np.nan
        return d

    ours = tk.primitive(solver, vjp=rule, jvp=rule)
    agrees(
        lambda x, module: (
            ours(x) * ours(x + 1) * x if module is not np else 16 * x**3 * (x + 1) ** 2
        )
    )


def test_settings_replay_as_they_were():
    def linear(x, matrix, weights):
        return weights * (matrix @ x)

    ours = tk.primitive(linear, vjp=lambda g, y, x, a, weights: (linear(g, a, weights), None))
    matrix, weights = sp.csr_array(2 * np.eye(3)), np.full(3, 3.0)
    f = record(lambda x: np.sum(ours(x, matrix, weights=weights)), X0)
    matrix.data[:] = weights[:] = 0
    assert f(X1) == 9
    assert f.derivative().tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    "form", [list, np.float32, np.int64, lambda a: a[:, None], lambda a: (a,), np.asmatrix]
)
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_results_of_rules_are_aligned(form):
    f = record(tk.primitive(cube, vjp=lambda g, y, x: form(3 * x**2 * g)), X0)
    assert f.derivative().dtype == float
    assert f.derivative().tolist() == [3, 12, 27]


@pytest.mark.parametrize(
    ("result", "error", "text"),
    [
        (np.ones((3, 2)), InputError, r"shape \(3, 2\) for input 0, and not \(2, 3\)"),
        (np.ones(3), InputError, "shape"),
        (1.0, InputError, "shape"),
        (np.ones((2, 3)) * 1j, InputError, "complex"),
        ("text", InputError, "str"),
        (None, MissingRuleError, "None for input 0"),
    ],
)
def test_wrong_results_of_rules_are_refused(result, error, text):
    f = record(tk.primitive(cube, vjp=lambda g, y, x: result), np.ones((2, 3)))
    with pytest.raises(error, match=f"vjp rule of 'cube'.*{text}"):
        f.derivative()


def test_a_rule_that_forgets_an_input_is_refused():
    f = record(lambda x: tk.primitive(np.add, vjp=lambda g, y, a, b: g)(x, x), np.ones(2))
    with pytest.raises(InputError, match="tuple of 2"):
        f.derivative()


@pytest.mark.parametrize(("missing", "sweep"), [("hvp", "hessian"), ("jvp", "tlm")])
def test_a_missing_rule_is_named(missing, sweep):
    f = record(tk.primitive(cube, **{**CUBE, missing: None}), X0)
    with pytest.raises(MissingRuleError, match=f"'cube' has no {missing} rule"):
        getattr(f, sweep)(V)
    assert f.derivative().tolist() == [3, 12, 27]


def test_taped_values_cannot_slip_past_the_arguments():
    from tapekit.scipy import sparse

    with tk.push_tape():
        x, k = tk.array(X0), tk.array(2.0)
        with pytest.raises(UnsupportedError, match="not one of its arguments"):
            tk.primitive(lambda x: (k * x).value)(x)
        with pytest.raises(UnsupportedError, match="not one of its arguments"):
            tk.primitive(lambda x: (x, k))(x)
        for setting in (k, [k], {"k": k}, tk.AdjFloat(2.0), sparse.diags_array(x)):
            with pytest.raises(UnsupportedError, match="positional"):
                tk.primitive(lambda x, k: x)(x, k=setting)
        with pytest.raises(UnsupportedError, match="positional"):
            tk.primitive(lambda a: a.diagonal())(sparse.diags_array(x))


def test_of_buffers_it_gives_buffers():
    scaled = tk.primitive(lambda x, *, factor: (x, factor * x))

    def model(x):
        ones = tnp.ones(3)
        same, double = scaled(ones, factor=tnp.full(3, 2.0))
        same[0], double[1:] = x[0], x[1:] ** 2
        return np.sum(ones + same * double)

    f = record(model, X0)
    assert f(X1) == 3 + 1 + 1 + 4
    assert f.derivative().tolist() == [2, -2, 4]


def test_an_output_that_changes_shape():
    positive = tk.primitive(lambda x: x[x > 0], vjp=lambda g, y, x: 1.0 * (x > 0) * g[0])
    with pytest.raises(BranchError, match=r"float64\[2\] here"):
        record(positive, X0)(X1)
    f = tk.trace(lambda x: np.sum(positive(x)), X0)
    assert f(X1) == 2.5
    assert f.derivative().tolist() == [1, 0, 1]


@dataclass(slots=True)
class Parameters:
    k: float
    unread: object
    itself: object = None


@pytest.mark.parametrize("kind", [Parameters, SimpleNamespace])
def test_a_record_of_settings_replays_as_it_was(kind):
    scale = tk.primitive(lambda x, p: p.k * x, vjp=lambda g, y, x, p: p.k * g)
    with tk.push_tape():
        x = tk.array(1.0)
        settings = kind(k=2.0, unread=x)
        settings.itself = settings
        y = scale(x, p=settings)
        settings.k = 3.0
        f = tk.ReducedFunctional(scale(y, p=settings), tk.Control(x))
    assert (f.derivative(), f(2.0)) == (6, 12)
