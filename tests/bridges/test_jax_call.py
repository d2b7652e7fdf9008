"""JAX's pytrees, loops and custom rules on the tape."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bridge_oracles import assert_same_sweeps, functional
from jax import lax

import tapekit as tk
from tapekit.errors import InputError, MissingRuleError, UnsupportedError
from tapekit.jax import call


def sine(factor):
    """With a rule for reverse mode alone, which reads `factor` when it runs."""

    @jax.custom_vjp
    def function(x):
        return jnp.sin(x)

    function.defvjp(lambda x: (function(x), x), lambda x, g: (factor[0] * jnp.cos(x) * g,))
    return function


def forward_sine(factor):
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvps(lambda t, y, x: factor[0] * jnp.cos(x) * t)
    return function


def printing(x):
    jax.debug.print("{}", x[0])
    return x**3


CASES = {
    "scan": (
        lambda x: lax.scan(lambda y, _: (jnp.sin(y) * x, None), x, length=2)[0],
        lambda x: np.sin(np.sin(x) * x) * x,
    ),
    "cond": (
        lambda x: lax.cond(x[0] > x[1], jnp.exp, jnp.sin, x),
        lambda x: np.where(x[0] > x[1], np.exp(x), np.sin(x)),
    ),
    "jit, vmap and grad": (jax.jit(jax.vmap(jax.grad(jnp.sin))), np.cos),
    "stop_gradient": (lambda x: lax.stop_gradient(x) * x, lambda x: tk.stop_gradient(x) * x),
    "softplus": (jax.nn.softplus, lambda x: np.log1p(np.exp(x))),
    "relu": (lambda x: jax.nn.relu(x - 0.8) ** 3, lambda x: np.maximum(x - 0.8, 0) ** 3),
    "custom_vjp": (sine([1]), np.sin),
    "custom_jvp": (forward_sine([1]), np.sin),
    "printing": (printing, lambda x: x**3),
}


@pytest.mark.parametrize("name", CASES)
def test_functions_in_every_sweep(name):
    assert_same_sweeps(lambda x: call(CASES[name][0], x), CASES[name][1], (3,))


@jax.tree_util.register_pytree_node_class
class Layer:
    def __init__(self, weight, activation):
        self.weight, self.activation = weight, activation

    def tree_flatten(self):
        return [self.weight], self.activation

    @classmethod
    def tree_unflatten(cls, activation, leaves):
        return cls(*leaves, activation)


def test_pytrees_go_in_and_come_out():
    def model(x, w):
        law = lambda p, x: Layer(p["one"].activation(p["one"].weight @ x), None)  # noqa: E731
        return call(law, {"one": Layer(w, jnp.tanh)}, x).weight

    assert_same_sweeps(model, lambda x, w: np.tanh(w @ x), (2,), (3, 2))


def test_a_key_gives_the_same_noise_on_each_replay():
    def noisy(x, key):
        return x * jax.random.normal(key, dtype=jnp.float32)

    for seed in 0, 1:
        f = functional(lambda x, seed=seed: call(noisy, x, jax.random.key(seed)), 0.0)
        assert f([1.0]) == f.derivative() == [pytest.approx(noisy(1, jax.random.key(seed)))]


@pytest.mark.parametrize("custom", [sine, forward_sine])
def test_a_custom_rule_is_read_when_it_is_recorded(custom):
    factor = [2.0]
    first = functional(lambda x, a: call(lambda x, a: a * custom(factor)(x), x, a), 1.0, 1.0)
    factor[0] = 3.0
    second = functional(lambda x, a: call(lambda x, a: a * custom(factor)(x), x, a), 1.0, 1.0)
    factor[0] = np.nan
    for f, wanted in (first, 2), (second, 3):
        assert f.derivative() == pytest.approx([wanted * np.cos(1), np.sin(1)])
        assert f.tlm([1.0, 0.0]) == pytest.approx([wanted * np.cos(1)])
        assert f.hessian([1.0, 0.0]) == pytest.approx([-wanted * np.sin(1), wanted * np.cos(1)])


def test_an_array_that_a_jitted_function_closes_over_may_change_later():
    factor = np.full(100, 2.0)
    f = functional(lambda x: call(jax.jit(lambda x: factor * x**2), x), np.ones(100))
    factor[:] = 0
    assert np.all(f([np.full(100, 3.0)])[0] == 18) and np.all(f.derivative()[0] == 12)


def test_the_steps_of_a_loop_share_their_derivatives():
    with tk.push_tape() as tape:
        call(lambda x: jax.nn.relu(x), call(lambda x: jax.nn.relu(x), tk.array(1.0)))
    first, second = tape.get_blocks()
    assert first.op._trace is second.op._trace


def test_missing_rules_raise():
    doubling = functional(
        lambda x: call(lambda x: lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x), x), 1.0
    )
    assert doubling([3.0]) == [12] and doubling.tlm([1.0]) == [4]
    with pytest.raises(MissingRuleError, match=r"cannot give the gradient.*while_loop"):
        doubling.derivative()
    callback = functional(lambda x: call(lambda x: jax.pure_callback(np.sign, x, x), x), 1.0)
    with pytest.raises(MissingRuleError, match="callbacks do not support JVP"):
        callback.derivative()


def test_a_state_is_refused():
    count = jax.new_ref(0.0)

    def counting(x):
        count[...] += 1
        return x * count[...]

    with pytest.raises(UnsupportedError, match="has a state"):
        functional(lambda x: call(counting, x), 1.0)
    assert count[...] == 0


def test_a_call_inside_a_transform_is_refused():
    with pytest.raises(UnsupportedError, match="as_function"):
        jax.grad(lambda x: call(jnp.sin, x))(1.0)


DRAWS = [
    lambda key: jax.random.normal(key, (4,)),
    lambda key: jax.random.bernoulli(key, 0.5, (4,)),
    lambda key: jax.random.randint(key, (4,), 0, 9),
    lambda key: jax.random.gamma(key, 2.0, (4,)),
    lambda key: jax.random.normal(jax.random.key(-1), (4,), jnp.float32),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_key_gives_the_programs_own_numbers_or_raises(draw):
    def noisy(x):
        return x * draw(jax.random.key(0))

    with pytest.raises(UnsupportedError, match=r"Draw them outside.*jax_enable_x64"):
        call(noisy, np.ones(4))
    with jax.enable_x64(True):
        assert call(noisy, np.ones(4)) == pytest.approx(np.array(noisy(np.ones(4))))


def test_a_carry_in_single_precision_raises_with_a_remedy():
    def total(x, zero=None):
        return lax.scan(lambda s, y: (s + y, None), jnp.zeros(()) if zero is None else zero, x)[0]

    outside = jnp.zeros(())
    with pytest.raises(InputError, match="Make that array inside the function"):
        call(lambda x: total(x, outside), np.ones(3))
    assert call(total, np.ones(3)) == 3


def test_a_scan_takes_jaxs_arrays_and_keys(x64):
    def step(u, row):
        return call(lambda u, a, key: u * a * jax.random.normal(key), u, *row), None

    keys = jax.random.split(jax.random.key(0), 3)
    rows = jnp.full(3, 2.0), jax.random.key_data(keys)
    wanted = 8 * np.prod([jax.random.normal(key) for key in keys])
    assert tk.grad(lambda u: tk.scan(step, u, rows)[0])(1.0) == pytest.approx(wanted)
