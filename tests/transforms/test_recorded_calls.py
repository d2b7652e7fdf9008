"""A functional's own methods, while a tape is recording."""

import io

import numpy
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from tape.own_types import sine

import tapekit as tk
import tapekit.numpy as np
from tapekit.errors import BranchError, InputError, TapeError, UnsupportedError
from tapekit.scipy import integrate, optimize

X = numpy.array([1.0, 2.0, 3.0])


def quartic(x):
    return np.sum(x**4)


def test_a_call_moves_the_point_and_its_sweeps_do_not():
    f = tk.trace(quartic, numpy.zeros(3))
    outer = tk.trace(lambda x: f(2 * x) + f.derivative() @ x, X)
    assert outer(2 * X) == 48 * quartic(2 * X)
    assert_allclose(outer.hessian(X), 48 * 12 * 4 * X**3)
    assert_allclose(f.derivative(), 32 * X**3)


def test_a_call_does_not_move_its_caller_through_a_control_that_they_share():
    x = tk.array(X)
    with tk.push_tape():
        f = tk.ReducedFunctional(quartic(x), tk.Control(x))
    with tk.push_tape():
        J = x @ x + f(x) + f(2 * x)
    assert_allclose(tk.compute_gradient(J, tk.Control(x)), 2 * X + 68 * X**3)
    assert_allclose(f.derivative(), 32 * X**3)


def test_calls_on_the_tape_of_the_functional_name_the_remedy():
    with tk.push_tape():
        x, y = tk.array(X), tk.array(X)
        J = tk.ReducedFunctional(quartic(x), tk.Control(x))(2 * y)
    with pytest.raises(InputError, match="tape of its own"):
        tk.compute_gradient(J, tk.Control(y))


@pytest.mark.parametrize("zeros", [numpy.zeros, np.zeros])
@pytest.mark.parametrize("kind", ["call", "functional", "function"])
def test_a_buffer_of_data_may_be_filled_again(kind, zeros):
    def model(a, data):
        return np.sum(a**2 * data**2)

    f = tk.trace(model, [X, X])
    shot = {
        "call": lambda a, data: f([a, data]),
        "functional": lambda a, data: tk.grad(f, 1)(a, data) @ data / 2,
        "function": lambda a, data: tk.grad(model, 1)(a, data) @ data / 2,
    }[kind]
    with tk.push_tape():
        a, data, J = tk.array(X), zeros(3), 0
        for k in 1, 2, 0:
            data[:] = k
            J = J + shot(a, data)
    assert_allclose(tk.compute_gradient(J, tk.Control(a)), 10 * X)


def test_floats_stay_floats():
    with tk.push_tape():
        a = tk.AdjFloat(1.0)
        f = tk.ReducedFunctional(a**3, tk.Control(a))
    with tk.push_tape():
        x = tk.AdjFloat(2.0)
        parts = f(x * x), f.derivative(), f.tlm(x)
        J = parts[0] + parts[1] + parts[2]
    assert list(map(type, parts)) == [tk.AdjFloat] * 3
    outer = tk.ReducedFunctional(J, tk.Control(x))
    assert (J, outer(1.0), outer.derivative(), outer.hessian(1.0)) == (208, 7, 33, 126)


def test_a_traced_functional_records_again_inside_another():
    shift = tk.array(0.0)
    f = tk.trace(lambda x: x**2 if x > shift else -(x**3), 1.0)
    with tk.push_tape():
        x = tk.array(2.0)
        J = f(x) + f(-x)
    outer = tk.ReducedFunctional(J, [tk.Control(x), tk.Control(shift)])
    assert (outer([-3.0, 0.0]), outer.derivative()[0]) == (36, -33)
    assert (outer([3.0, 5.0]), outer.derivative()[0]) == (0, 0)


def test_what_a_functional_closes_over_is_an_operand():
    weight = tk.array(2.0)
    f = tk.trace(lambda x: weight**2 * quartic(x), X, scale=0.5)
    with tk.push_tape():
        x = tk.array(X)
        J = f(x) + tk.grad(f)(X)[0]
    outer = tk.ReducedFunctional(J, [tk.Control(x), tk.Control(weight)])
    assert J.value == 2 * 102
    assert (outer([X, 3.0]), outer.derivative()[1]) == (4.5 * 102, 3 * 102)


def test_lists_and_names():
    f = tk.trace(lambda p: [p["a"] * p["x"], p["a"] ** 2], {"a": 0.0, "x": 0 * X})

    def model(a):
        scaled, square = f({"a": a, "x": X})
        gradient = f.derivative([a * X, 1.0])  # 14 a + 2 a, and a² X
        tangent = f.tlm({"a": a, "x": X})  # 2 a X, and 2 a²
        action = f.hessian({"a": 1.0, "x": X}, [X, None])  # 14 a + 2 + 14
        parts = scaled[0], square, gradient["a"], gradient["x"][1], *tangent[0], tangent[1]
        return sum(parts) + action["a"] + f.jacobian()[1]["a"]

    outer = tk.trace(model, 1.0)
    assert (outer(2.0), outer.derivative()) == (45 * 2 + 5 * 4 + 16, 45 + 20)


def test_forces_of_the_running_tape_in_each_step():
    def run(k, force):
        q, p = k * X, np.zeros(3)
        for _ in range(10):
            p = p - 0.1 * force(q, k)
            q = q + 0.1 * p
        return q @ q

    def taped(q, k):
        return tk.compute_gradient(-(k**2) * np.sum(np.cos(q)), tk.Control(q))

    f, by_hand = (
        tk.trace(lambda k, force=force: run(k, force), 1.0)
        for force in (taped, lambda q, k: k**2 * np.sin(q))
    )
    assert_allclose(*[(g(0.7), g.derivative(), g.hessian(1.0)) for g in (f, by_hand)])


def test_a_force_in_a_residual_and_in_a_right_hand_side():
    def force(u, k):
        return tk.compute_gradient(k * quartic(u) / 4, tk.Control(u))

    root = tk.trace(lambda k: tk.solve_nonlinear(lambda u: force(u, k) - X**3, X + 1), 1.0)
    assert_allclose([root(8.0), root.tlm(1.0)], [X / 2, -X / 48])

    def decay(k):
        return integrate.solve_ivp(lambda t, u: -force(u, k), (0, 1), tk.array(X), rtol=1e-9).y[
            0, -1
        ]

    assert_allclose(tk.value_and_grad(decay)(1.5), [0.5, -0.125], rtol=1e-4)


def test_results_may_be_looked_at():
    with tk.push_tape():
        x = tk.array(X)
        J = quartic(x)
        g, H = tk.compute_gradient(J, tk.Control(x)), tk.compute_jacobian(x**2, tk.Control(x))
        assert float(np.linalg.norm(g[:2] / 4)) == 65**0.5
        assert (g.tolist(), g[0].item()) == ([4, 32, 108], 4)
        assert numpy.allclose(g, 4 * X**3)
        assert g == pytest.approx(4 * X**3)
        assert_allclose(g, 4 * X**3)
        assert_array_equal(numpy.sort(numpy.linalg.eigvals(H)), 2 * X)
        assert_allclose(scipy.linalg.expm(H).diagonal(), numpy.exp(2 * X))
        numpy.savetxt(io.StringIO(), g)
        total = numpy.zeros(3)
        total += g
        total[:2] = g[1:]
        later = J + x[0]
        if g[0] > 5:
            pytest.fail("It is 4.")
    assert total.tolist() == [32, 108, 108]
    assert tk.ReducedFunctional(later, tk.Control(x))(2 * X) == 16 * 98 + 2


def test_a_result_that_has_met_the_model_stays_on_the_tape():
    with pytest.raises(UnsupportedError), tk.push_tape():
        x = tk.array(X)
        float(tk.compute_gradient(quartic(x), tk.Control(x)) @ x)


CONVERSIONS = {
    "float": lambda f, x: float(f(x)),
    "item": lambda f, x: (2 * f(x)).item(),
    "array": lambda f, x: numpy.asarray(f(2 * x)),
    "gradient": lambda f, x: [f(x), f.derivative().tolist()[0]][1],
    "branch": lambda f, x: 1 if float(f(x)) > 0 else 2,
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_converted_call_does_not_return_to_the_model(name):
    f = tk.trace(quartic, X)
    with pytest.raises(UnsupportedError, match=r"test_recorded_calls.py:\d+, the result.*\.value"):
        tk.trace(lambda x: x @ x * CONVERSIONS[name](f, x), X)
    with tk.push_tape() as outer:
        x = tk.array(X)
        with tk.push_tape() as inner:
            J = x @ x * CONVERSIONS[name](f, x)
        outer.add_block(tk.TapeBlock(inner))
    with pytest.raises(UnsupportedError, match="became plain"):
        tk.compute_gradient(J, tk.Control(x))


def test_a_call_may_be_logged_or_give_data(capsys):
    f = tk.trace(quartic, X)
    with tk.push_tape():
        x, truth = tk.array(X), tk.array(2 * X)
        print(float(f(x)))
        assert float(f(x)) == 98
        text, constant = "%g" % f(x), f(x).value  # noqa: UP031
        J = (f(x) - float(f(truth))) * constant
        last = float(f(x))
    assert (capsys.readouterr().out, text, last) == ("98.0\n", "98", 98)
    assert_allclose(tk.compute_gradient(J, tk.Control(x)), 98 * 4 * X**3)


def test_a_branch_on_a_result_is_guarded():
    f = tk.trace(lambda x: x**3, 0.0)
    with tk.push_tape():
        x = tk.array(1.0)
        J = x**2 if f(x) > 0 else -x
    with pytest.raises(BranchError):
        tk.ReducedFunctional(J, tk.Control(x))(-1.0)


def test_an_optimisers_loop_leaves_the_tape_as_it_is():
    with tk.push_tape() as tape:
        x, weight = tk.array(X), tk.array(1.0)
        f = tk.ReducedFunctional(weight * quartic(x - 1), tk.Control(x))
        count, point = len(tape.get_blocks()), X
        for _ in range(5):
            f(point)
            point = numpy.asarray(point - 0.01 * f.derivative() - 0.01 * f.hessian(X))
        assert len(tape.get_blocks()) == count


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "SLSQP", "trust-constr"])
@pytest.mark.parametrize("module", [scipy.optimize, optimize])
def test_scipy_minimises_a_functional_while_recording(method, module):
    with tk.push_tape():
        x, data = tk.array(X), tk.array([3.0, 1.0, 2.0])
        J = np.sum(np.cosh(x - data))
        both = tk.value_and_grad(tk.ReducedFunctional(J, tk.Control(x)))
        best = module.minimize(both, X, jac=True, method=method)
    assert_allclose(best.x, data.value, atol=1e-3)
    assert tk.ReducedFunctional(J, tk.Control(data))(X) == 3


@pytest.mark.parametrize("compiled", [False, True])
def test_a_functional_is_transformed_on_its_own_tape(compiled):
    with tk.push_tape():
        x = tk.array(X)
        f = tk.ReducedFunctional(quartic(x), tk.Control(x))
        J = np.sum(tk.grad(f.compile() if compiled else f)(2 * x))
    assert_allclose(tk.compute_gradient(J, tk.Control(x)), 96 * X**2)


def test_one_with_a_foreign_block_is_refused_there():
    with tk.push_tape():
        x = tk.array(X)
        force = tk.grad(tk.ReducedFunctional(np.sum(sine(x, "array")[0]), tk.Control(x)))
        J = force(2 * x) @ x
        assert J.value == pytest.approx(numpy.cos(2 * X) @ X)
    with pytest.raises(InputError, match="tape of its own"):
        tk.ReducedFunctional(J, tk.Control(x))
    with pytest.raises(UnsupportedError, match="recorded once"), tk.push_tape():
        x = tk.array(X)
        force = tk.grad(tk.ReducedFunctional(np.sum(sine(x, "array")[0]), tk.Control(x)))
        tk.solve_nonlinear(lambda u: force(u) + 2 * u, X)


@pytest.mark.parametrize("around", [tk.solve_nonlinear, lambda model, x: tk.grad(model)(x)])
@pytest.mark.parametrize("energy", [lambda u, k: k**2 * u**2, lambda u, k: k**2 * u**2 * k])
def test_a_gradient_by_a_value_from_outside_the_function_is_refused(around, energy):
    with pytest.raises(TapeError, match=r"recorded once|another tape"), tk.push_tape():
        k = tk.array(2.0)
        around(lambda u: tk.compute_gradient(energy(u, k), tk.Control(k)) + u - 1, 1.0)


def test_the_sweeps_of_the_tape_itself_cross_a_recorded_gradient():
    with tk.push_tape() as tape:
        x = tk.array(X)
        g = tk.grad(quartic)(x)
        J = g @ X
    J.block_variable.adj_value = 1.0
    tape.evaluate_adj()
    assert_allclose(g.block_variable.adj_value, X)
    assert_allclose(x.block_variable.adj_value, 12 * X**3)
