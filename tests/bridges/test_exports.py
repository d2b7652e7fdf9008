"""Functionals in PyTorch and JAX, against the same model in each framework's own operations."""

import copy
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pyadjoint
import pytest
import torch
from bridge_oracles import assert_bad_input_raises
from jax import lax
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS
from torch.fx.experimental.proxy_tensor import make_fx

import tapekit as tk
from tapekit.errors import BranchError, InputError, MissingRuleError, SolveError, UnsupportedError
from tapekit.scipy import sparse

L = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(3, 3))
M, V = np.array([0.3, -0.2, 0.5]), np.array([1.0, -2.0, 0.5])
TORCH = SimpleNamespace(xp=torch, array=torch.tensor, bridge=tk.torch, func=torch.func)
JAX = SimpleNamespace(xp=jnp, array=jnp.array, bridge=tk.jax, func=jax)


@pytest.fixture(params=["torch", "jax", "jit"])
def fw(request, x64):
    mode = jax.jit if request.param == "jit" else lambda f: f
    return SimpleNamespace(**vars(TORCH if request.param == "torch" else JAX), mode=mode)


def solve(fw):
    def model(m, load):
        u = sparse.linalg.spsolve(L + sparse.diags_array(np.exp(m)), load * np.ones(3))
        return [u, np.sum(u**2)]

    return fw.bridge.as_function(tk.trace(model, [np.zeros(3), 1.0]))


def native(fw):
    def model(m, load):
        A = fw.array(L.toarray()) + fw.xp.diag(fw.xp.exp(m))
        u = fw.xp.linalg.inv(A).sum(1) * load
        return u, (u**2).sum()

    return model


def loss_of(model):
    """Two calls at different points, each with weights that vary."""

    def loss(m):
        (u, size), (other, _) = model(m, m[0]), model(2 * m, m[1] ** 2)
        return (u**3 * other).sum() + size**2

    return loss


def state_of(model):
    return lambda m: model(m, m[0])[0]


def along(fw, function):
    return lambda m: fw.func.jvp(function, (m,), (fw.array(V),))[1]


def batched(fw, function):
    return lambda m: fw.func.vmap(function, 1)(fw.xp.stack([m, -m], 1))


TRANSFORMS = {
    "value": lambda fw, model: loss_of(model),
    "grad": lambda fw, model: fw.func.grad(loss_of(model)),
    "jvp": lambda fw, model: along(fw, state_of(model)),
    "jacfwd": lambda fw, model: fw.func.jacfwd(state_of(model)),
    "jacrev": lambda fw, model: fw.func.jacrev(state_of(model)),
    "hessian": lambda fw, model: fw.func.hessian(loss_of(model)),
    "reverse over reverse": lambda fw, model: fw.func.jacrev(fw.func.grad(loss_of(model))),
    "reverse over forward": lambda fw, model: fw.func.jacrev(along(fw, state_of(model))),
    "forward over forward": lambda fw, model: fw.func.jacfwd(along(fw, state_of(model))),
    "vmap of grad": lambda fw, model: batched(fw, fw.func.grad(loss_of(model))),
    "grad of vmap": lambda fw, model: fw.func.jacrev(batched(fw, loss_of(model))),
    "vmap of hessian": lambda fw, model: batched(fw, fw.func.hessian(loss_of(model))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(fw, name):
    found = fw.mode(TRANSFORMS[name](fw, solve(fw)))(fw.array(M))
    wanted = fw.mode(TRANSFORMS[name](fw, native(fw)))(fw.array(M))
    np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-13)


def test_taylor_rates(fw):
    loss = loss_of(solve(fw))
    value, m = fw.mode(loss), fw.array(M)
    slope, bend = (
        float(fw.mode(f)(m) @ fw.array(V))
        for f in (fw.func.grad(loss), along(fw, fw.func.grad(loss)))
    )
    steps = 0.002 / 2 ** np.arange(3)
    first = np.array([value(fw.array(M + h * V)) - value(m) for h in steps]) - steps * slope
    second = first - steps**2 / 2 * bend
    assert np.log2(first[:-1] / first[1:]) == pytest.approx(2, abs=0.1)
    assert np.log2(second[:-1] / second[1:]) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("modes", ["rrr", "frr", "rfr", "rrf", "fff", "ffr", "frf", "rff"])
def test_a_third_derivative_raises(fw, modes):
    function = fw.bridge.as_function(tk.trace(np.exp, 1.0))
    for mode in modes:
        function = (fw.func.jacrev if mode == "r" else fw.func.jacfwd)(function)
    with pytest.raises(MissingRuleError, match="third order"):
        fw.mode(function)(fw.array(1.0))


def test_minibatches_types_and_plain_values(fw):
    model, wanted = solve(fw), native(fw)(fw.array(np.arange(1.0, 4)), 0.7)[0]
    assert fw.mode(model)(np.zeros((2, 1, 3)), np.ones(4))[0].shape == (2, 4, 3)
    assert fw.mode(model)(np.zeros((0, 3)), 1.0)[0].shape == (0, 3)
    for found in model([1, 2, 3], 0.7), model([fw.array([1, 2, 3]), np.float64(0.7)]):
        np.testing.assert_allclose(found[0], wanted, rtol=1e-14)
    single = fw.array([1, 2, 3], dtype=fw.xp.float32)
    gradient = fw.mode(fw.func.grad(lambda m: model(m, 0.7)[1]))(single)
    assert model(single, 0.7)[0].dtype == gradient.dtype == fw.xp.float32


def test_named_parameters(fw):
    f = tk.trace(
        lambda p, x: p["a"] * p["b"][0] ** 2 * x, [{"a": 1.0, "b": (2.0,), "by": "x"}, 1.0]
    )
    function = fw.bridge.as_function(f)

    def of_numbers(p):
        return function(p | {"by": "x"}, 2.0)

    gradient = fw.mode(fw.func.grad(of_numbers))({"b": (fw.array(3.0),), "a": fw.array(2.0)})
    assert gradient == {"a": 18, "b": (24,)}
    with pytest.raises(InputError, match="is a fixed setting"):
        function({"a": 1.0, "b": (2.0,), "by": "y"}, 1.0)
    with pytest.raises(InputError, match=r"Control p.a has a minibatch|Control x has a minibatch"):
        function({"a": np.ones(2), "b": (2.0,), "by": "x"}, np.ones(3))


def test_bad_input(fw):
    assert_bad_input_raises(fw.bridge.as_function, fw.mode(solve(fw)), M)


def test_a_failed_replay_raises_and_leaves_the_function_usable(fw):
    with tk.push_tape():
        x = tk.array(1.0)
        f = tk.ReducedFunctional(x**2 if x > 0 else -x, tk.Control(x))
    slope = fw.mode(fw.func.grad(fw.bridge.as_function(f)))
    with pytest.raises((BranchError, jax.errors.JaxRuntimeError), match=r"branch|path"):
        float(slope(fw.array(-1.0)))
    assert slope(fw.array(3.0)) == 6


def test_a_point_that_has_diverged_gives_nan(fw):
    values = fw.mode(solve(fw))(fw.array(np.stack([M, np.nan * M, M])), 1.0)[1]
    assert np.isnan(float(values[1])) and values[0] == values[2] > 0


@pytest.mark.parametrize(
    "root",
    [
        lambda a: sparse.linalg.spsolve((a + abs(a)) * L, np.ones(3))[0] * 3 / 4,
        lambda a: tk.solve_nonlinear(lambda u: 16 * u**2 - 81 / 16 * a, 1.0),
    ],
)
def test_a_failed_solve_raises_in_pytorch_and_gives_nan_in_jax(fw, root):
    function = fw.bridge.as_function(tk.trace(root, 2.0))
    both = fw.mode(fw.func.vmap(lambda a: (function(a), fw.func.grad(function)(a))))
    if fw.xp is torch:
        with pytest.raises(SolveError):
            both(fw.array([-1.0, 1.0]))
    else:
        with pytest.warns(RuntimeWarning, match="as_function gives NaN"):
            assert np.isnan(both(fw.array([-1.0, 1.0]))).tolist() == [[True, False]] * 2
    assert float(both(fw.array([1.0]))[0][0]) == pytest.approx(9 / 16)


def test_a_traced_functional_records_again(fw):
    function = fw.bridge.as_function(tk.trace(lambda x: x**2 if x > 0 else -x, 1.0))
    slopes = fw.mode(fw.func.vmap(fw.func.grad(function)))(fw.array([-1.0, 3.0, -2.0]))
    assert slopes.tolist() == [-1, 6, -1]


@pytest.mark.parametrize("fw", [TORCH, JAX], ids=["torch", "jax"])
def test_a_gradient_is_that_of_its_own_call_or_raises(fw):
    with tk.push_tape():
        x, data = tk.array(1.0), tk.array(2.0)
        f = tk.ReducedFunctional(data * x**2, tk.Control(x))
    function = fw.bridge.as_function(f)
    _, back = fw.func.vjp(function, fw.array(3.0))
    f(5.0)
    assert back(fw.array(1.0)) == (12,)
    tk.Control(data).update(7.0)
    with pytest.raises(tk.TapeError, match="Make that input a control"):
        back(fw.array(1.0))
    assert fw.func.grad(function)(fw.array(3.0)) == 42
    tk.Control(data).update(2.0)
    assert back(fw.array(1.0)) == (12,)


def test_threads_share_one_function(fw):
    slope = fw.mode(fw.func.grad(fw.bridge.as_function(tk.trace(lambda x: x**3, 1.0))))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: float(slope(fw.array(float(k)))), range(40)))
    assert found == [3 * k**2 for k in range(40)]


def test_a_framework_on_a_tape_in_a_framework(fw):
    for inner in TORCH, JAX:
        f = tk.trace(
            lambda m, load, inner=inner: inner.bridge.call(native(inner), m, load), [M, 1.0]
        )
        found = fw.mode(fw.func.hessian(loss_of(fw.bridge.as_function(f))))(fw.array(M))
        np.testing.assert_allclose(found, fw.func.hessian(loss_of(native(fw)))(fw.array(M)))


def test_a_functional_of_plain_pyadjoint(fw):
    with pyadjoint.set_working_tape(pyadjoint.Tape()):
        pyadjoint.continue_annotation()
        a = pyadjoint.AdjFloat(1.0)
        cube = fw.bridge.as_function(pyadjoint.ReducedFunctional(a * a * a, pyadjoint.Control(a)))
        pyadjoint.pause_annotation()
    assert fw.mode(fw.func.vmap(fw.func.hessian(cube)))(fw.array([2.0, 3.0])).tolist() == [12, 18]


def test_pytorchs_own_checks():
    point = torch.tensor(M, requires_grad=True), torch.tensor(0.7, dtype=float, requires_grad=True)
    batches = {"check_batched_grad": True}
    model = solve(TORCH)
    assert torch.autograd.gradcheck(
        lambda *xs: tuple(model(*xs)), point, check_forward_ad=True, **batches
    )
    assert torch.autograd.gradgradcheck(
        lambda *xs: tuple(model(*xs)), point, check_fwd_over_rev=True, **batches
    )


def twice(loss, m):
    (gradient,) = torch.autograd.grad(loss(m.requires_grad_()), m, create_graph=True)
    (gradient**2).sum().backward()
    return m.grad


def penalised_jacobian(loss, m):
    jacobian = torch.autograd.functional.jacobian(loss, m.requires_grad_(), True, vectorize=True)
    return torch.autograd.grad((jacobian**2).sum(), m)[0]


def overwritten(loss, m):
    copy = m.requires_grad_().clone()
    value = loss(copy.clone())
    copy += 1
    value *= 2
    return torch.autograd.grad(value, m)[0]


@pytest.mark.parametrize(
    "use",
    [
        twice,
        penalised_jacobian,
        overwritten,
        lambda loss, m: torch.autograd.functional.hvp(loss, m, torch.tensor(V))[1],
        lambda loss, m: torch.autograd.functional.hessian(loss, m, vectorize=True),
        lambda loss, m: torch.autograd.functional.jacobian(
            loss, m, vectorize=True, strategy="forward-mode"
        ),
        lambda loss, m: torch.inference_mode()(loss)(m),
        lambda loss, m: torch.autograd.grad(
            torch.compile(loss, backend="eager")(m.requires_grad_()), m
        )[0],
    ],
)
def test_autograd(use):
    found, wanted = (use(loss_of(make(TORCH)), torch.tensor(M)) for make in (solve, native))
    np.testing.assert_allclose(found, wanted, rtol=1e-10)


def test_a_third_backward_raises():
    x = torch.tensor(1.0, requires_grad=True)
    y = tk.torch.as_function(tk.trace(np.exp, 1.0))(x)
    for _ in range(2):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(MissingRuleError, match="third order"):
        y.backward()


def test_adam_fits_a_network_through_a_solve():
    torch.manual_seed(0)
    layer, model = torch.nn.Linear(1, 3), solve(TORCH)
    x, adam = torch.tensor([[-1.0], [1.0]]), torch.optim.Adam(layer.parameters(), 0.1)
    data = model(x * torch.tensor(M).float(), 1.0)[0]
    for _ in range(150):
        adam.zero_grad()
        torch.nn.functional.mse_loss(model(layer(x), 1.0)[0], data).backward()
        adam.step()
    np.testing.assert_allclose(layer.weight.detach()[:, 0], M, atol=0.02)


def in_scan(step):
    return lambda m: lax.scan(lambda u, _: (step(u), None), m, length=3)[0]


def in_while(step):
    return lambda m: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, step(c[1])), (0, m))[1]


@pytest.mark.parametrize(
    "use",
    [
        lambda step: jax.hessian(in_scan(step)),
        lambda step: jax.jacrev(jax.jacrev(in_scan(jax.checkpoint(step)))),
        lambda step: jax.jacfwd(jax.jacfwd(in_while(step))),
        lambda step: jax.jacrev(lambda m: lax.cond(m[0] > 0, step, jnp.sin, m)),
        lambda step: jax.jacrev(in_scan(lambda u: jax.grad(lambda u: step(u)[0])(u))),
        lambda step: lambda m: jax.linear_transpose(jax.linearize(step, m)[1], m)(m)[0],
    ],
)
def test_jaxs_loops(use, x64):
    found, wanted = (use(state_of(make(JAX)))(jnp.array(M)) for make in (solve, native))
    np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-14)


def test_jax_in_single_precision():
    found, wanted = (jax.jit(jax.hessian(loss_of(make(JAX))))(M) for make in (solve, native))
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_a_callback_that_is_still_running_never_changes_a_gradient():
    f = tk.trace(lambda x: np.sum(x**3), np.ones(300))
    slope, cube = jax.jit(jax.grad(tk.jax.as_function(f))), jax.jit(lambda A: (A @ A @ A)[0])
    for _ in range(20):
        pending = slope(cube(jnp.eye(300)))
        try:
            assert f(np.full(300, 2.0)) == 2400 and np.all(f.derivative() == 12)
        except tk.TapeError as error:
            assert "thread" in str(error)
        assert pending[0] == 3


ON_TWO_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, tapekit as tk
jax.config.update("jax_num_cpu_devices", 2)
A = jnp.eye(500)
for sine in np.sin, lambda A: tk.jax.call(jnp.sin, A):
    f = tk.trace(lambda A: np.sum(sine(A)), np.zeros(A.shape))
    slope = jax.grad(tk.jax.as_function(f))
    found = jax.jit(slope)(A @ A @ A), jax.pmap(slope)(jnp.stack([0 * A, A]))[1]
    print(np.allclose(found, np.cos(A)), flush=True)
"""


@pytest.mark.parametrize("threads", [2, 3])
def test_jax_on_a_tape_in_jax_needs_a_free_thread_and_does_not_hang(threads):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PJRT_NPROC": str(threads)}
    command = [sys.executable, "-c", ON_TWO_DEVICES]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert run.stdout.split() == ["True"] * (threads - 1), run.stderr
    assert ("PJRT_NPROC=3" in run.stderr) == (threads == 2)


def test_numpyro_in_single_precision():
    state = tk.jax.as_function(tk.trace(lambda a: a * np.array([1.0, 2.0]), 0.0))

    def model():
        a = numpyro.sample("a", Normal())
        numpyro.sample("data", Normal(state(a), 0.5), obs=jnp.array([1.0, 2.0]))

    sampler = MCMC(NUTS(model), num_warmup=200, num_samples=1000, progress_bar=False)
    sampler.run(jax.random.key(0))
    a = sampler.get_samples()["a"]
    assert [a.mean(), a.std()] == pytest.approx([20 / 21, 21**-0.5], abs=0.04)


def test_nuts_matches_a_closed_form_posterior(x64):
    data, noise = np.array([0.9, 1.4, 0.8]), 0.3
    state = tk.jax.as_function(tk.trace(lambda load: sparse.linalg.spsolve(L.tocsc(), load), M))

    def log_density(load):
        return -jnp.sum(((state(load) - data) / noise) ** 2 + load**2) / 2

    G = np.linalg.inv(L.toarray()) / noise
    covariance = np.linalg.inv(G.T @ G + np.eye(3))
    mean, sizes = covariance @ G.T @ data / noise, np.sqrt(np.diag(covariance))
    nuts = blackjax.nuts(log_density, 0.15, jnp.ones(3))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    def chain(key):
        return lax.scan(step, nuts.init(jnp.zeros(3)), jax.random.split(key, 550))[1][50:]

    samples = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), 2)).reshape(-1, 3)
    # A thousand independent samples would have errors of 0.03 and 0.045.
    assert np.abs((samples.mean(0) - mean) / sizes).max() < 0.15
    assert np.abs((np.cov(samples.T) - covariance) / np.outer(sizes, sizes)).max() < 0.2


@pytest.mark.parametrize("output", [0, 1])
@pytest.mark.filterwarnings("ignore:as_function gives NaN")
def test_a_failed_solve_reaches_every_output_and_derivative(output):
    f = tk.trace(lambda z: [tk.solve_nonlinear(lambda u: u**2 - z[0], 1.0), z[1] ** 3], np.ones(2))
    function, z = tk.jax.as_function(f), jnp.array([-1.0, 1.0])

    def one(z):
        return function(z)[output]

    found = [one(z), jax.grad(one)(z), jax.jvp(one, (z,), (0 * z,))[1], jax.vjp(one, z)[1](0.0)]
    found += [jax.hessian(one)(z), jax.jacfwd(jax.jacfwd(one))(z)]
    assert all(np.isnan(each).all() for each in found)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
def test_a_graph_of_pytorchs_runs_the_tape_or_raises():
    cube, x = tk.torch.as_function(tk.trace(lambda x: x**3, np.ones(2))), torch.tensor([1.0, 2.0])

    class Model(torch.nn.Module):
        def forward(self, x):
            return cube(x)

    for capture in (
        lambda: torch.func.linearize(cube, x),
        lambda: make_fx(Model())(x),
        lambda: torch.export.export(Model(), (x,)),
    ):
        with pytest.raises(UnsupportedError, match=r"Use torch\.func\.jvp"):
            capture()
    assert torch.func.jvp(cube, (x,), (x,))[1].tolist() == [3, 24]
    assert torch.jit.trace(Model(), x)(2 * x).tolist() == [8, 64]


@pytest.mark.parametrize("fw", [TORCH, JAX], ids=["torch", "jax"])
def test_it_is_pickled_as_its_functional_is(fw):
    cube = fw.bridge.as_function(tk.trace(lambda x: x**3, 1.0))
    assert fw.func.grad(pickle.loads(pickle.dumps(cube)))(fw.array(2.0)) == 12
    f = tk.trace(lambda x: fw.bridge.call(fw.xp.square, x), 1.0)
    assert copy.deepcopy(fw.bridge.as_function(f))(fw.array(3.0)) == 9
    for attempt in lambda: pickle.dumps(fw.bridge.as_function(f)), lambda: copy.deepcopy(f):
        with pytest.raises(pickle.PicklingError, match="Record the model"):
            attempt()
