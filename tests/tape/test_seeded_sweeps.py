"""The tape's own sweeps, from seeds and flags that are set by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from own_types import Layer, MatrixLayer, Vector, make, plain, sine

import tapekit as tk
from tapekit.errors import SolveError

X, V, W = np.array([0.3, 0.7]), np.array([1.0, -2.0]), np.array([0.5, 4.0])
kinds = pytest.mark.parametrize("kind", ["array", "vector"])


def three_sines(kind, block_type=Layer):
    with tk.push_tape() as tape:
        values = [make(kind, X)]
        for _ in range(3):
            values.append(sine(values[-1], kind, block_type)[0])
    slopes = [np.cos(plain(value)) for value in values[:3]]
    return tape, [value.block_variable for value in values], slopes


def seed(kind, values):
    return Vector(values) if kind == "vector" else values


@kinds
def test_a_tangent_seed_on_the_way_is_added_to_what_arrives(kind):
    tape, (x, a, _, c), slopes = three_sines(kind)
    x.tlm_value, a.tlm_value = seed(kind, V), seed(kind, W)
    for _ in range(2):
        tape.evaluate_tlm()
        assert_allclose(plain(c.tlm_value), (slopes[0] * V + W) * slopes[1] * slopes[2])


@kinds
@pytest.mark.parametrize("block_type", [Layer, MatrixLayer])
def test_so_is_a_matrix(kind, block_type):
    tape, (x, a, _, c), slopes = three_sines(kind, block_type)
    x.tlm_matrix, a.tlm_matrix = [np.eye(2), None], [np.diag(W), V]
    tape.evaluate_tlm_matrix()
    assert_allclose(c.tlm_matrix[0], np.diag((slopes[0] + W) * slopes[1] * slopes[2]))
    assert_allclose(c.tlm_matrix[1], V * slopes[1] * slopes[2])
    c.reset_variables("tlm_matrix")
    assert c.tlm_matrix is None


@pytest.mark.parametrize(
    ("bad", "message"), [(np.eye(2), "must be a list"), ([np.eye(3)], r"shapes \[\(3, 3\)\]")]
)
def test_a_bad_matrix_is_refused(bad, message):
    tape, (x, *_), _ = three_sines("array")
    x.tlm_matrix = bad
    with pytest.raises(tk.TapeError, match=message):
        tape.evaluate_tlm_matrix()


@kinds
def test_a_second_order_seed_may_stand_where_no_weight_reaches(kind):
    tape, (x, a, _, c), slopes = three_sines(kind)
    x.tlm_value, c.hessian_value = seed(kind, V), seed(kind, W)
    with pytest.raises(tk.TapeError, match="needs the weights"):
        tape.evaluate_hessian()
    a.adj_value = seed(kind, np.ones(2))
    tape.evaluate_hessian()
    assert_allclose(plain(x.hessian_value), W * np.prod(slopes, axis=0) - np.sin(X) * V)


def test_markings_by_hand_choose_the_inputs():
    with tk.push_tape() as tape:
        x, y = tk.array(2.0), tk.array(3.0)
        J = x * x * y
    J.block_variable.adj_value = 1.0
    with tape.marked_nodes(x):
        tape.evaluate_adj(markings=True)
    assert (x.block_variable.adj_value, y.block_variable.adj_value) == (12, None)


def test_an_adjoint_that_stops_early_leaves_its_result_at_the_cut():
    tape, (x, a, _, c), slopes = three_sines("array")
    c.adj_value = W
    tape.evaluate_adj(last_block=1, inputs=x)
    assert_allclose(a.adj_value, W * slopes[1] * slopes[2])
    assert x.adj_value is None


def test_a_sub_tape_resets_only_its_own_variables():
    with tk.push_tape() as tape:
        x = tk.array(2.0)
        u = x * x
        with tk.record_tape_block("cube") as group:
            J = u**3
    J.block_variable.adj_value = 1.0
    tape.evaluate_adj()
    group.tape.reset_variables()
    assert [v.block_variable.adj_value for v in (x, u, J)] == [192, None, None]

    u.block_variable.tlm_matrix = [np.float64(1)]
    group.evaluate_tlm_matrix()
    assert J.block_variable.tlm_matrix == [48]


def test_a_kink_is_refused_behind_a_foreign_output():
    with tk.push_tape():
        a = tk.array(np.diag([5.0, 2, 2]))
        out, _ = sine(np.linalg.eigvalsh(a)[:1], "vector")
    with pytest.raises(SolveError, match="is repeated"):
        tk.compute_tlm(out, tk.Control(a), np.ones((3, 3)))
