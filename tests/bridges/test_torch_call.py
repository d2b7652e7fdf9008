"""PyTorch's modules on the tape, and the ways in which autograd loses a derivative."""

import ctypes

import numpy as np
import pytest
import torch
from bridge_oracles import assert_same_sweeps, by_hand, functional, temperature
from torch import nn

import tapekit as tk
from tapekit.errors import BranchError, InputError, MissingRuleError, UnsupportedError
from tapekit.torch import as_function, call


def network(*between, inputs=1, hidden=4):
    """In single precision, as PyTorch makes it."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), *between, nn.Linear(hidden, 1))


def arrays(module):
    return {name: p.detach().double().numpy() for name, p in module.named_parameters()}


def oracle(x, w1, b1, w2, b2):
    return by_hand(x, w1.T, b1, w2.T, b2)


@pytest.mark.parametrize("named", [False, True])
def test_a_module_in_every_sweep(named):
    net = network(inputs=2)
    before = arrays(net)

    def model(x, *w):
        return call(net, x, weights=dict(reversed([*zip(before, w)])) if named else w)

    assert_same_sweeps(model, oracle, (5, 2), *(w.shape for w in before.values()))
    assert all(map(np.array_equal, arrays(net).values(), before.values()))
    assert all(p.grad is None and p.dtype == torch.float32 for p in net.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net,
        lambda net: lambda x: net(x),
        lambda net: lambda x: net(x.float()).double(),
        lambda net: torch.func.vmap(net),
        lambda net: torch.compile(net, backend="eager"),
        torch.jit.script,
    ],
)
def test_other_weights_are_constants_in_double_precision(wrap):
    net = network()
    before = list(arrays(net).values())
    assert_same_sweeps(lambda x: call(wrap(net), x), lambda x: oracle(x, *before), (5, 1))
    f, x = functional(lambda x: call(wrap(net), x), np.zeros((2, 1))), np.ones((2, 1))
    with torch.no_grad():
        net[0].weight *= 2
    np.testing.assert_allclose(f([x])[0], oracle(x, *before), rtol=1e-14)


def test_some_weights_frozen_weights_and_tied_weights():
    net = network()
    w1, b1, _, b2 = arrays(net).values()
    wanted = lambda w: oracle(np.ones((3, 1)), w1, b1, w, b2)  # noqa: E731
    assert_same_sweeps(
        lambda w: call(net, np.ones((3, 1)), weights={"2.weight": w}), wanted, (1, 4)
    )
    net.requires_grad_(False)[2].weight.requires_grad_(True)
    assert_same_sweeps(lambda w: call(net, np.ones((3, 1)), weights=[w]), wanted, (1, 4))
    tied = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    tied[1].weight = tied[0].weight
    assert_same_sweeps(lambda x, w: call(tied, x, weights=[w]), lambda x, w: w @ w @ x, 2, (2, 2))


LAYERS = {
    "normalisation": lambda: nn.Sequential(nn.Conv1d(2, 3, 2), nn.LayerNorm(3), nn.GELU()),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.RReLU(), nn.SiLU()),
    "in place": lambda: nn.Sequential(nn.Linear(4, 3), nn.ELU(inplace=True), nn.Softplus()),
    "recurrent": lambda: nn.GRU(4, 3),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 3, activation="gelu", batch_first=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_against_differences(name):
    torch.manual_seed(0)
    net, (x, v) = LAYERS[name]().double().eval(), np.random.default_rng(0).normal(size=(2, 2, 2, 4))
    f = functional(lambda x: np.sum(call(net, x)[0] ** 3), 0 * x)
    down, middle, up = (
        (net(torch.tensor(x + h * v))[0] ** 3).sum().item() for h in (-1e-4, 0, 1e-4)
    )
    assert f([x])[0] == pytest.approx(middle, rel=1e-12)
    slopes = [f.tlm([v])[0], np.sum(f.derivative()[0] * v)]
    assert slopes == pytest.approx([(up - down) / 2e-4] * 2, rel=1e-5)
    assert np.sum(f.hessian([v])[0] * v) == pytest.approx((up - 2 * middle + down) / 1e-8, rel=1e-3)


def filled(x):
    y = torch.zeros(2, 3)  # In single precision.
    y[0] = x**2
    y[1].add_(x).mul_(x[0])
    return y


def overwriting(x):
    x[0] = x[1] * 2
    total = torch.tensor([1.0, 2.0, 3.0])
    total += x**2
    return total


def slope_of_an_energy(x):
    x.requires_grad_(True)
    return torch.autograd.grad((x**4).sum(), x, create_graph=True)[0]


def masked(x):
    with torch.no_grad():
        is_large = x.abs() > 0.8
    print(f"{x[0]:.2f}", x)
    return is_large * x**2


RIGHT = {
    "filling": (filled, lambda x: np.stack([x**2, x * x[0]])),
    "overwriting": (overwriting, lambda x: np.stack([2 * x[1], x[1], x[2]]) ** 2 + [1, 2, 3]),
    "autograd.grad": (slope_of_an_energy, lambda x: 4 * x**3),
    "a new leaf": (lambda x: slope_of_an_energy(x.detach()), lambda x: 4 * x**3),
    "func.grad": (torch.func.vmap(torch.func.grad(torch.sin)), np.cos),
    "func.jacfwd": (torch.func.jacfwd(torch.sin), lambda x: np.diag(np.cos(x))),
    "a mask without autograd": (masked, lambda x: (x > 0.8) * x**2),
    "a harmless detach": (
        lambda x: (x - x.max().detach()).exp() / (x - x.max().detach()).exp().sum(),
        lambda x: np.exp(x) / np.sum(np.exp(x)),
    ),
    "a sparse constant": (lambda x: torch.eye(3).double().to_sparse() @ x**2, lambda x: x**2),
    "a branch that holds": (lambda x: x**3 if x.sum() > 0 else -x, lambda x: x**3),
}


@pytest.mark.parametrize("name", RIGHT)
def test_programs_that_keep_their_derivatives(name):
    assert_same_sweeps(lambda x: call(RIGHT[name][0], x), RIGHT[name][1], (3,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_mode_of_the_caller_does_not_matter(mode):
    with mode():
        assert_same_sweeps(lambda x: call(slope_of_an_energy, x), lambda x: 4 * x**3, (3,))


def scaled_in_secret(x):
    y = x + 1
    with torch.no_grad():
        y.mul_(x)
    return y


def replaced_in_secret(x):
    y = x + 1
    y.data = x**2
    return y


LOST = {
    "detach": (lambda x: x.detach() * x, "hides a part"),
    "data": (lambda x: x.data**2, "hides a part"),
    "a copy": (lambda x: torch.tensor(x) ** 3 + x, "hides a part"),
    "no_grad": (torch.no_grad()(torch.sin), "hides a part"),
    "inference_mode": (torch.inference_mode()(torch.sin), "hides a part"),
    "a write without autograd": (scaled_in_secret, "hides a part"),
    "a gradient without a graph": (lambda x: torch.autograd.grad((x**4).sum(), x)[0], "hides a"),
    "a parameter": (lambda x: nn.Parameter(x) ** 2, "out of PyTorch"),
    "new data": (replaced_in_secret, "out of PyTorch"),
    "numpy": (lambda x: torch.from_numpy(np.sin(x.detach().numpy())), "out of PyTorch"),
    "a ufunc": (lambda x: np.sin(x.detach()), "out of PyTorch"),
    "dlpack": (lambda x: torch.from_dlpack(x.detach()), "out of PyTorch"),
    "item": (lambda x: x * x[0].item(), "out of PyTorch"),
    "float": (lambda x: x * float(x[0]), "out of PyTorch"),
    "tolist": (lambda x: x * x.tolist()[0], "out of PyTorch"),
    "a list": (lambda x: torch.tensor([x[0], x[1]]), "out of PyTorch"),
    "a list for a class": (lambda x: torch.DoubleTensor([x[0], x[1]]), "out of PyTorch"),
    "noise": (lambda x: x + torch.randn(2), "random numbers"),
    "own noise": (lambda x: x + torch.rand(2, generator=torch.Generator()), "random numbers"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("start", [0.0, 1.0])
@pytest.mark.parametrize("name", LOST)
def test_lost_derivatives_are_refused(name, start):
    with pytest.raises(UnsupportedError, match=LOST[name][1]):
        functional(lambda x: call(LOST[name][0], x), [start, start])


def test_a_write_that_is_no_operation_is_refused():
    def extension(x):
        y = torch.zeros_like(x)
        ctypes.memmove(y.data_ptr(), x.data_ptr(), 8)
        return y

    with pytest.raises(UnsupportedError, match="outside PyTorch's operations"):
        functional(lambda x: call(extension, x), 1.0)


def test_a_constant_that_is_meant():
    f = functional(lambda x: call(lambda x, c: c * x, x, tk.stop_gradient(x)), 0.0)
    assert f([3.0]) == [9] and f.derivative() == [3]


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused_and_leaves_the_module_alone(layer):
    net = network(layer)
    before = {name: value.clone() for name, value in net.state_dict().items()}
    with pytest.raises(UnsupportedError, match=r"module.eval\(\)"):
        functional(lambda x: call(net, x), np.ones((5, 1)))
    assert all(torch.equal(before[name], value) for name, value in net.state_dict().items())
    found = functional(lambda x: call(net.eval(), x), np.ones((5, 1)))([np.zeros((5, 1))])[0]
    np.testing.assert_allclose(found, net(torch.zeros(5, 1)).detach(), rtol=1e-5)


@pytest.mark.parametrize(
    "law",
    [
        lambda x: (x**2).sum() if x.min() > 0 else x[0] ** 2,
        lambda x: (x[x > 0] ** 2).sum(),
        lambda x: sum(x[i] ** 2 for i in range(int((x > 0).sum()))),
    ],
)
def test_a_branch_that_flips_raises_or_is_recorded_again(law):
    with pytest.raises(BranchError, match=r"torch\.where"):
        functional(lambda x: call(law, x), [1.0, 1.0])([[3.0, -1.0]])
    f = tk.trace(lambda x: call(law, x), np.ones(2))
    assert f([3.0, -1.0]) == 9 and list(f.derivative()) == [6, 0]


class Exponential(torch.autograd.Function):
    """Autograd's own second derivative of it is zero, since `ctx.slope` has no graph."""

    @staticmethod
    def forward(ctx, x, factor, is_numpy):
        ctx.slope, ctx.is_numpy = factor * x.exp(), is_numpy
        return x.exp()

    @staticmethod
    def backward(ctx, g):
        return torch.tensor(g.numpy()) if ctx.is_numpy else g * ctx.slope, None, None


def test_custom_functions():
    def model(factor, is_numpy=False):
        return lambda x: call(lambda x: Exponential.apply(x**2, factor, is_numpy), x)

    assert_same_sweeps(model(1), lambda x: np.exp(x**2), (3,))
    f = functional(model(-1), 0.0)
    f([1.0])
    assert f.derivative() == f.tlm([1.0]) == [pytest.approx(-2 * np.e)]
    with pytest.raises(MissingRuleError, match="not the derivative of the operations"):
        f.hessian([1.0])
    with pytest.raises(UnsupportedError, match="out of PyTorch"):
        functional(model(1, is_numpy=True), 0.0)
    with pytest.raises(UnsupportedError, match="hides a part"):
        functional(lambda x: call(lambda x: Exponential.apply(x, 1, False) * x.detach(), x), 1.0)


def test_missing_rules_raise():
    with pytest.raises(MissingRuleError, match="cannot give the gradient"):
        functional(lambda x: call(lambda x: torch.special.zeta(x, 2.0), x), 2.0).derivative()
    with pytest.raises(MissingRuleError, match="inplace"):
        functional(lambda x: call(lambda x: x.exp().mul_(2), x), 2.0).derivative()


def test_bad_weights():
    net, x = network(), np.ones((2, 1))
    for message, attempt in {
        "is for modules": lambda: call(torch.sin, x, weights=[x]),
        "has weights of shapes": lambda: call(net, x, weights=[*arrays(net).values()][::-1]),
        "must be a list or a dict": lambda: call(net, x, weights=x),
        "and no 'bias'": lambda: call(net, x, weights={"bias": x}),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


def test_a_network_recovers_a_conductivity_through_a_newton_solve():
    net = network().double()

    def misfit(weights):
        T = temperature(lambda T: np.exp(call(net, T[..., None], weights=weights)[..., 0]))
        return np.sum((T - data) ** 2)

    def error():
        T = torch.linspace(0, data.max(), 50).double()[:, None]
        return (net(T).exp() * (1 + T) / 2 - 1).abs().max()

    def closure():
        optimiser.zero_grad()
        value = loss(dict(net.named_parameters()))
        value.backward()
        return value

    data = temperature(lambda T: 2 / (1 + T))
    loss = as_function(tk.trace(misfit, arrays(net)))
    optimiser = torch.optim.LBFGS(net.parameters(), max_iter=60, line_search_fn="strong_wolfe")
    assert error() > 0.3
    optimiser.step(closure)
    assert error() < 0.05


def force(energy):
    def gradient(x):
        total = energy(x).flatten().cumsum(0).sin().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0]

    return gradient


NORMALISED = {
    "rows of weights": lambda x: torch._weight_norm(x.view(3, 4), x[:3, None], 0),
    "columns of weights": lambda x: torch._weight_norm(x.view(3, 4), x[None, :4], 1),
    "layer": force(lambda x: nn.functional.layer_norm(x.view(3, 4), (4,), x[:4], x[4:8])),
    "layer, in single precision": force(nn.LayerNorm(12)),
    "instance": force(lambda x: nn.functional.instance_norm(x.view(1, 3, 4), weight=x[:3])),
    "batch": force(lambda x: nn.functional.batch_norm(x.view(4, 3), None, None, training=True)),
    "batch, in evaluation": force(lambda x: EVALUATING(x.view(4, 3))),
    "group": force(lambda x: nn.functional.group_norm(x.view(1, 4, 3), 2, x[:4], x[4:8])),
}
EVALUATING = nn.BatchNorm1d(3).eval()


@pytest.mark.parametrize("name", NORMALISED)
def test_a_fused_normalisation_has_true_hessian_actions(name):
    first, x, v = np.random.default_rng(0).normal(size=(3, 12))
    f = tk.trace(lambda x: np.sum(np.sin(call(NORMALISED[name], x))), first)
    plain = NORMALISED[name](torch.tensor(x).float().requires_grad_()).sin().sum().item()
    (above, up), (below, down) = [(f(x + h * v), f.derivative()) for h in (1e-6, -1e-6)]
    assert f(x) == pytest.approx(plain, rel=1e-4)
    assert [f.derivative() @ v, f.tlm(v)] == pytest.approx([(above - below) / 2e-6] * 2)
    assert f.hessian(v) == pytest.approx((up - down) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "hook",
    [
        lambda y: y.register_hook(lambda g: 2 * g),
        lambda y: y.grad_fn.register_prehook(lambda gs: (2 * gs[0],)),
    ],
)
def test_a_hook_is_a_custom_gradient(hook):
    def square(x):
        hook(y := x * x)
        return y

    f = tk.trace(lambda x: call(square, x), 1.0)
    assert (f(3.0), f.derivative(), f.tlm(1.0)) == (9, 12, 12)
    with pytest.raises(MissingRuleError, match="by a hook"):
        f.hessian(1.0)


def test_the_weights_may_be_a_state_dict_with_running_statistics():
    module, x = nn.BatchNorm1d(3).double(), np.arange(12.0).reshape(2, 3, 2)
    with pytest.raises(UnsupportedError, match=r"module\.eval\(\)"):
        call(module, x, weights=module.state_dict())
    module(torch.tensor(x))
    weights = module.eval().state_dict()
    assert call(module, x, weights=weights) == pytest.approx(
        module(torch.tensor(x)).detach().numpy()
    )
    gradient = tk.trace(lambda w: np.sum(call(module, x, weights=w)), weights).derivative()
    assert gradient["bias"].tolist() == [4, 4, 4]
    assert gradient["running_mean"] == pytest.approx(
        -4 / np.sqrt(module.running_var.numpy() + 1e-5)
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_weights_of_a_script_cannot_be_replaced():
    module = nn.Linear(1, 1)
    with pytest.raises(InputError, match="module that it was made from"):
        call(torch.jit.script(module), np.ones(1), weights=module.state_dict())


def test_a_trace_refuses_to_record_again_with_other_weights():
    net = torch.nn.Linear(1, 1).double()
    f = tk.trace(lambda x: tk.torch.call(net, x if x[0] > 0 else -x)[0], np.ones(1))
    with torch.no_grad():
        net.weight += 1
    with pytest.raises(tk.TapeError, match="Changed since then: `net`"):
        f(-np.ones(1))
