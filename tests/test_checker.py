"""The checker finds planted faults."""

import numpy as np
import pytest
from checker import case, check

import tapekit as tk
from tapekit.arrays.recording import record
from tapekit.ops.base import numbered, sparse_map
from tapekit.ops.opaque import Opaque, plus_cotangent


class Cube(Opaque):
    name = "cube"

    def apply(self, x):
        return x**3

    def reads(self, active):
        return (0,)

    def tangent(self, ts, y, xs):
        return 3 * xs[0] ** 2 * ts[0]

    def cotangent(self, g, y, xs, active):
        return (3 * xs[0] ** 2 * g,)

    def second_order(self, g, ts, h, ty, y, xs, active):
        return plus_cotangent(self, [6 * xs[0] * g * ts[0]], h, y, xs, active)

    def higher_order(self, g, directions, y, xs, active):
        factors = [ts[0] for ts in directions] + ([] if g is None else [g])
        derivative = 6 * np.prod(factors, axis=0) * xs[0] ** (g is None and len(factors) == 2)
        return derivative if g is None else [derivative]

    def jacobian(self, position, g, output, y, xs):
        entries = numbered(xs[0].shape)
        return sparse_map(entries, entries, 3 * xs[0] ** 2, (entries.size, entries.size))


def cube_with(**changes):
    op = type("Planted", (Cube,), changes)()
    return case(lambda x: record(op, x), (2, 3), plain=lambda x: x**3)


def slightly_off(rule):
    def wrong(*arguments):
        right = getattr(Cube, rule)(*arguments)
        return (1.001 * right[0],) if isinstance(right, tuple | list) else 1.001 * right

    return {rule: wrong}


def test_a_right_rule_passes():
    check(cube_with())


@pytest.mark.parametrize(
    ("rule", "sweep"),
    [
        ("apply", "recording"),
        ("tangent", "tangent"),
        ("cotangent", "adjoint"),
        ("second_order", "Hessian"),
        ("higher_order", "tangent of a tangent"),
        ("jacobian", "sparse Jacobian"),
    ],
)
def test_a_wrong_rule_fails_in_its_sweep(rule, sweep):
    with pytest.raises(AssertionError, match=f"^{sweep}: off by"):
        check(cube_with(**slightly_off(rule)))


def test_a_rule_that_is_wrong_at_third_order_alone():
    def higher_order(self, g, directions, *rest):
        factor = 1.01 if len(directions) + (g is not None) == 3 else 1
        return np.multiply(factor, Cube.higher_order(self, g, directions, *rest))

    with pytest.raises(AssertionError, match=r"^third order: off by"):
        check(cube_with(higher_order=higher_order))


def test_an_operand_that_reads_does_not_name():
    with pytest.raises(TypeError, match="NoneType"):
        check(cube_with(reads=lambda self, active: ()))


def test_an_output_that_reads_does_not_name():
    with pytest.raises(TypeError, match="NoneType"):
        check(cube_with(tangent=lambda self, ts, y, xs: 3 * y / xs[0] * ts[0]))


def test_a_rule_that_ignores_the_batch_axis():
    def cotangent(self, g, y, xs, active):
        return (3 * xs[0] ** 2 * (g if g.ndim == xs[0].ndim else g[::-1]),)

    with pytest.raises(AssertionError, match="batched"):
        check(cube_with(cotangent=cotangent))


def test_a_rule_that_is_wrong_for_complex_values():
    def cotangent(self, g, y, xs, active):
        return (3 * np.conj(xs[0]) ** 2 * g,)

    with pytest.raises(AssertionError, match="with complex inputs"):
        check(cube_with(cotangent=cotangent))


def test_a_choice_frozen_at_the_recorded_point():
    def frozen(x):
        return np.where((x.value if isinstance(x, tk.Array) else x) > 0, x, 0.0)

    with pytest.raises(AssertionError, match=r"^replay"):
        check(case(frozen, (2, 3)))


def test_a_copy_in_place_of_a_view():
    with pytest.raises(AssertionError, match="is a view: True"):
        check(case(lambda x: x.T.copy(), (2, 3), plain=lambda x: x.T))
