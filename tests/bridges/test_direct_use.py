"""A taped value that meets a framework without the bridge."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tapekit as tk

ONES, PARAMETER = torch.ones(2, dtype=float), torch.ones(2, requires_grad=True)
USES = {
    "torch": [
        torch.tensor,
        torch.as_tensor,
        torch.Tensor,
        torch.sin,
        torch.nn.Linear(2, 1),
        lambda x: torch.tensor([x, x]),
        lambda x: torch.stack([x, x]),
        lambda x: ONES * x,
        lambda x: ONES.clone().add_(x),
        lambda x: x * PARAMETER,
        lambda x: tk.torch.as_function(tk.trace(np.sum, np.ones(2)))(x),
    ],
    "jax": [
        jnp.asarray,
        jnp.sin,
        jax.device_put,
        jax.jit(jnp.sin),
        jax.grad(jnp.sum),
        lambda x: jnp.array([x, x]),
        lambda x: jnp.ones(2) * x,
        lambda x: jax.grad(lambda y: np.sum(x * y))(1.0),
        lambda x: tk.jax.as_function(tk.trace(np.sum, np.ones(2)))(x),
    ],
}


@pytest.mark.parametrize("value", [1.5, [1.0, 2.0]])
@pytest.mark.parametrize(("name", "use"), [(name, use) for name in USES for use in USES[name]])
def test_it_raises_and_names_the_bridge(name, use, value):
    with tk.push_tape(), pytest.raises((tk.TapeError, TypeError), match=rf"{name}\.as_function"):
        use(tk.array(value))


@pytest.mark.parametrize("use", [torch.from_numpy, jax.lax.sin, jax.nn.relu])
def test_a_function_that_checks_the_type_alone_raises_its_own_error(use):
    with tk.push_tape(), pytest.raises(TypeError, match="Array"):
        use(tk.array([1.0]))


@pytest.mark.parametrize("constant", [torch.tensor([2.0, 3.0]), jnp.array([2.0, 3.0])])
def test_a_frameworks_constant_is_a_constant_on_the_tape(constant):
    for use in lambda x: x * constant, lambda x: np.asarray(constant) * x:
        assert tk.grad(lambda x, use=use: np.sum(use(x)))(np.zeros(2)).tolist() == [2, 3]


@pytest.mark.parametrize("array", [torch.tensor, jnp.array])
def test_a_frameworks_array_among_named_parameters_is_a_control(array):
    def loss(p):
        return (p["a"] - 2) ** 2 + np.sum(3 * p["w"] ** 2)

    first = {"a": 1.0, "w": array([5.0, 8.0])}
    for gradient in tk.grad(loss)(first), tk.trace(loss, first).derivative():
        assert gradient["w"].tolist() == [30, 48]
    assert tk.minimize(tk.trace(loss, first))["w"] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize("use", [tk.trace, lambda f, p: tk.grad(f)(p)])
def test_a_first_value_that_requires_a_gradient_raises(use):
    with pytest.raises(tk.TapeError, match=r"first value.*detach"):
        use(lambda p: p["a"] * np.sum(p["w"]), {"a": 1.0, "w": PARAMETER})
