import inspect

import numpy as np
import pyadjoint
import pytest
from checkpoint_schedules import MultistageCheckpointSchedule
from models import Cube, cube, functional, minimal_surface, wave, zero_gradients

import tapekit as tk
from benchmarks import workloads
from tapekit.scipy import linalg, sparse


class WrongAdjoint(Cube):
    def evaluate_adj_component(self, *arguments):
        return 1.01 * super().evaluate_adj_component(*arguments)


class WrongTangent(Cube):
    def evaluate_tlm_component(self, *arguments):
        return 1.01 * super().evaluate_tlm_component(*arguments)


class BothWrongAlike(WrongAdjoint, WrongTangent):
    """It passes the test of the adjoint against the tangent."""


class NoCurvature(Cube):
    def evaluate_hessian_component(self, inputs, hessian_inputs, *rest):
        return 3 * inputs[0] ** 2 * hessian_inputs[0]


class OnlyCurvature(Cube):
    def evaluate_hessian_component(self, inputs, hessian_inputs, *rest):
        return super().evaluate_hessian_component(inputs, [0 * hessian_inputs[0]], *rest)


class HalfCurvature(Cube):
    def evaluate_hessian_component(self, inputs, hessian_inputs, adj_inputs, *rest):
        halved = [0.5 * adj_inputs[0]]
        return super().evaluate_hessian_component(inputs, hessian_inputs, halved, *rest)


class OtherReplay(Cube):
    def recompute_component(self, inputs, *rest):
        return inputs[0] ** 3 + 0.001


class NoHessian(Cube):
    evaluate_hessian_component = pyadjoint.Block.evaluate_hessian_component


class NoTangent(Cube):
    evaluate_tlm_component = pyadjoint.Block.evaluate_tlm_component


class NoReplay(Cube):
    recompute_component = pyadjoint.Block.recompute_component


class Raises(Cube):
    def evaluate_adj_component(self, *arguments):
        raise KeyError("mesh")


class Vector(pyadjoint.OverloadedType):
    """A user's type, with what pyadjoint's Taylor test needs and no more."""

    def __init__(self, entries):
        super().__init__()
        self.entries = np.array(getattr(entries, "entries", entries), float)

    def __pow__(self, power):
        return Vector(self.entries**power)

    def __mul__(self, other):
        return Vector(self.entries * getattr(other, "entries", other))

    def __add__(self, other):
        return Vector(self.entries + getattr(other, "entries", other))

    __rmul__, _ad_mul, _ad_add = __mul__, __mul__, __add__

    def _ad_create_checkpoint(self):
        return Vector(self)

    def _ad_restore_at_checkpoint(self, checkpoint):
        return checkpoint

    def _ad_dot(self, other):
        return float(self.entries @ other.entries)


class ListedVector(Vector):
    def _ad_copy(self):
        return ListedVector(self)

    @staticmethod
    def _ad_to_list(value):
        return list(value.entries)

    @staticmethod
    def _ad_assign_numpy(target, source, offset):
        target.entries[:] = source[offset : offset + target.entries.size]
        return target, offset + target.entries.size


PLANTED = {
    Cube: [],
    WrongAdjoint: ["wrong adjoint"],
    WrongTangent: ["wrong tangent"],
    BothWrongAlike: ["wrong tangent", "wrong adjoint"],
    NoCurvature: ["missing second-order term"],
    OnlyCurvature: ["wrong second-order term"],
    HalfCurvature: ["wrong second-order term"],
    OtherReplay: ["replay differs"],
    NoHessian: ["missing second-order term"],
    NoTangent: ["missing tangent"],
    NoReplay: ["missing replay"],
    Raises: ["failing adjoint"],
}
INPUTS = {
    "array": lambda: tk.array([0.5, -1.2, 0.0, 2.0]),
    "AdjFloat": lambda: tk.AdjFloat(0.7),
    "own type": lambda: ListedVector([0.5, -1.2, 2.0]),
    "own type without entries": lambda: Vector([0.5, -1.2, 2.0]),
}


def planted(kind, x):
    with tk.push_tape() as tape:
        y = cube(x)
        with tk.record_tape_block("model"), tape.name_scope("material"):
            y = cube(y, kind)
        J = cube(y)
    return tk.ReducedFunctional(J, tk.Control(x))


def problems(f):
    return [finding.problem for finding in f.check()]


@pytest.mark.parametrize("make", INPUTS.values(), ids=INPUTS)
@pytest.mark.parametrize("kind", PLANTED)
def test_a_planted_fault_is_found_and_no_other(kind, make):
    report = planted(kind, make()).check()
    assert [finding.problem for finding in report] == PLANTED[kind]
    assert {(f.block, f.scope) for f in report} <= {(kind.__name__, "model/material")}
    assert not report.notes


def test_the_report_names_scope_step_and_line_once_for_a_loop(capsys):
    def rule(g, y, x):
        return g * np.where(x < 1, 2 * x, x)

    square = tk.primitive(
        np.square, vjp=rule, jvp=lambda t, y, x: 2 * x * t, hvp=lambda g, t, y, x: 2 * g * t
    )
    with tk.push_tape() as tape:
        x = tk.array([0.3])
        total = 0.0
        for step in tape.timestepper(range(6)):
            with tape.name_scope("flux"):
                total, line = total + square(x + 0.25 * step), inspect.currentframe().f_lineno
    (finding,) = tk.ReducedFunctional(total, tk.Control(x)).check()
    assert (finding.problem, finding.step, finding.count) == ("wrong adjoint", 3, 3)
    assert (finding.file, finding.line) == (__file__, line)
    assert f"in scope 'flux' at step 3 ({__file__}:{line}), and 2 more" in capsys.readouterr().out


@pytest.mark.parametrize("make", [INPUTS["array"], INPUTS["AdjFloat"]])
def test_a_replay_that_differs_is_found_after_the_point_has_moved(make):
    f = planted(OtherReplay, x := make())
    f(np.full(np.shape(x), 0.9)[()])
    assert problems(f) == ["replay differs"]


def test_one_wrong_entry_among_many_is_found():
    class OneEntry(Cube):
        def evaluate_adj_component(self, *arguments):
            adjoint = np.array(super().evaluate_adj_component(*arguments))
            adjoint[-1] = 0
            return adjoint

    f = functional(lambda x: np.sum(cube(x, OneEntry)), np.linspace(1, 2, 100_000))
    assert problems(f) == ["wrong adjoint"]


def test_a_wrong_jacobian_method_is_found():
    class Matrix(Cube):
        factor = 3

        def evaluate_tlm_matrix_component(self, inputs, tlm_inputs, *rest):
            return [self.factor * np.asarray(inputs[0])[:, None] ** 2 * m for m in tlm_inputs[0]]

    assert problems(planted(Matrix, tk.array([1.0, 2.0]))) == []
    Matrix.factor = 2
    assert problems(planted(Matrix, tk.array([1.0, 2.0]))) == ["wrong tangent matrix"]


def test_a_faulty_block_off_the_path_is_not_blamed():
    assert problems(functional(lambda x: (cube(x, WrongAdjoint), np.sum(x**2))[1], [1.0])) == []


def poisson():
    model, point = workloads.poisson(12)
    return functional(lambda m: model(m, sparse), point)


def bratu():
    residual, _, point = workloads.bratu(8)
    return functional(
        lambda m: np.sum(tk.solve_nonlinear(lambda u: residual(u, m), np.zeros(64)) ** 2), point
    )


@pytest.mark.parametrize(
    "record",
    [
        poisson,
        bratu,
        minimal_surface,
        lambda: wave(12, 8),
        lambda: functional(*workloads.lorenz96(4), steps=True),
        lambda: functional(*workloads.chain(30)),
    ],
)
def test_nothing_is_reported_on_the_workloads(record):
    report = record().check()
    assert report == [] and report.notes == []
    assert report.tested == report.blocks > 0


@pytest.mark.parametrize(
    "model",
    [
        lambda x: np.sum(np.abs(x) + np.maximum(x, 0) + x * np.abs(x) + np.clip(x, 0, 1)),
        lambda x: np.median(x) + np.max(x) + np.sort(x)[2],
        lambda x: np.sum(np.where(x > 1, np.sqrt(x - 1), 0)),
        lambda x: np.sum(np.sin(1e9 * (x + 1)) + np.exp(x - 700) + 1e200 * x),
        lambda x: np.sum(np.abs(np.fft.rfft(x + np.arange(5)) * (1 + 2j)) ** 2),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_kinks_ties_and_extreme_scales_are_no_faults(model):
    assert problems(functional(model, np.zeros(5))) == []


def test_dense_factorisations_are_no_faults():
    def model(x):
        A = np.outer(x, x) + np.diag([1.0, 2.0, 3.0])
        values, vectors = np.linalg.eigh(A)
        x = linalg.cho_solve(linalg.cho_factor(A), x)
        return np.linalg.solve(A, x) @ np.linalg.cholesky(A) @ (values * vectors[0] ** 2)

    assert problems(functional(model, [0.3, 0.5, 0.9])) == []


def test_a_gradient_that_does_not_exist_is_not_passed():
    with pytest.raises(tk.TapeError, match="eigenvalue 1 is repeated"):
        functional(lambda A: np.linalg.eigvalsh(A)[0], np.eye(2)).check()


def test_single_precision_inside_a_block_is_no_fault():
    sine = tk.primitive(
        lambda x: np.sin(x.astype(np.float32)).astype(float),
        vjp=lambda g, y, x: g * np.cos(x),
        jvp=lambda t, y, x: t * np.cos(x),
        hvp=lambda g, t, y, x: -g * t * np.sin(x),
    )
    assert problems(functional(lambda x: np.sum(sine(x)), np.linspace(-3, 3, 5000))) == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("model", "point", "expected"),
    [
        (lambda x: np.sum(np.exp(np.log(x - 2))), [1, 3], [("NaN", "log")]),
        (lambda x: np.sum(np.sin(1 / x)), [0, 3], [("infinity", "divide"), ("NaN", "sin")]),
        (lambda x: np.sum(np.cos(x)), [np.nan, 3], [("NaN", "cos")]),
        (
            lambda x: np.sum(np.exp(np.sqrt(x)) + 2 * x),
            [0, 3],
            [("NaN or infinity in the gradient", "sqrt")],
        ),
    ],
)
def test_the_first_nan_is_located(model, point, expected):
    assert [(f.problem, f.block) for f in functional(model, point).check()] == expected


def test_a_gradient_that_is_always_zero_is_explained():
    notes = "\n".join(zero_gradients().check().notes)
    assert "'bias' is zero: it reaches the output only through stop_gradient" in notes
    assert "'forgotten' is zero: it does not reach the output" in notes


@pytest.mark.parametrize("schedule", [None, lambda: MultistageCheckpointSchedule(6, 2, 0)])
def test_the_tape_is_left_as_it_was(schedule):
    with tk.push_tape() as tape:
        if schedule:
            tape.enable_checkpointing(schedule())
        u = x = tk.array([0.3, 0.6])
        for step in tape.timestepper(range(6)):
            u = np.sin(cube(u, WrongTangent if step == 4 else Cube)) + x
        J = np.sum(u)
    f = tk.ReducedFunctional(J, tk.Control(x))
    value, gradient = f([0.2, 0.5]), f.derivative()
    x.block_variable.adj_value = seed = np.ones(2)
    before = f.summary()
    assert [(finding.problem, finding.step) for finding in f.check()] == [("wrong tangent", 4)]
    assert f.summary() == before and x.block_variable.adj_value is seed
    assert float(tk.Control(J).tape_value()) == value
    np.testing.assert_array_equal(tk.Control(x).tape_value(), [0.2, 0.5])
    np.testing.assert_array_equal(f.derivative(), gradient)


def test_values_of_a_users_type_are_left_as_they_were():
    f = planted(Cube, x := ListedVector([0.5, 2.0]))
    variables = [x.block_variable] + [b.get_outputs()[0] for b in f.tape.get_blocks(flat=True)[:2]]
    before = [(variable.checkpoint, variable.checkpoint.entries.copy()) for variable in variables]
    f.check()
    for variable, (checkpoint, entries) in zip(variables, before):
        assert variable.checkpoint is checkpoint
        np.testing.assert_array_equal(checkpoint.entries, entries)


@pytest.mark.parametrize(
    ("slope", "expected"), [(0.5, []), (0.6, ["wrong tangent", "wrong adjoint"])]
)
def test_a_block_that_raises_beyond_its_domain_is_judged_by_shorter_steps(slope, expected):
    def root(x):
        if np.any(x < 1):
            raise ValueError("below the yield stress")
        return np.sqrt(x)

    root = tk.primitive(
        root,
        vjp=lambda g, y, x: slope * g / y,
        jvp=lambda t, y, x: slope * t / y,
        hvp=lambda g, t, y, x: -0.25 * g * t / y**3,
    )
    assert problems(functional(lambda x: np.sum(root(x)), [1.0005, 2.0])) == expected


@pytest.mark.parametrize(("slope", "expected"), [(1, []), (2, ["wrong adjoint"])])
def test_a_block_with_many_inputs_is_tested_along_all_at_once(slope, expected):
    total = tk.primitive(
        lambda *xs: sum(xs),
        vjp=lambda g, y, *xs: (g, g, g, g, slope * g),
        jvp=lambda ts, y, *xs: sum(ts),
        hvp=lambda g, ts, y, *xs: [0 * g] * 5,
    )
    assert problems(functional(lambda x: total(*x), np.arange(1.0, 6))) == expected
