"""A function as a jaxpr, with the jaxprs of its derivatives. Equal ones are compiled once."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from hashlib import sha256
from itertools import compress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tapekit.bridges import threads
from tapekit.bridges.calling import OnTensors
from tapekit.bridges.operation import LinearMap, Trace
from tapekit.errors import InputError, MissingRuleError, UnsupportedError
from tapekit.ir.builder import spread
from tapekit.ir.types import Mask, Values

_CUSTOM = {"custom_jvp_call", "custom_vjp_call"}
_PRINTING = {"debug_callback", "debug_print"}
_CALLBACKS = {"io_callback", "tapekit"}
_RULES = {"jvp": "tangent", "vjp": "gradient", "hvp": "Hessian action"}
_X64 = 'begin the program with jax.config.update("jax_enable_x64", True)'
_NO_RULE = NotImplementedError, TypeError, ValueError
"""What JAX raises for an operation that it cannot differentiate."""


def traced(name: str, function: OnTensors, values: Values, taped: Mask) -> Trace:
    """`function` as it is now, with all that it closes over."""
    try:
        program = _Program(function, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in values])
    except TypeError as error:
        if not re.search(r"(?s)(?=.*(float|int)32)(?=.*(float|int)64)", str(error)):
            raise
        raise InputError(
            f"{name!r} runs in double precision, and mixes that with a 32-bit array. Make that "
            f"array inside the function and without a dtype, or {_X64}. JAX says: {error}"
        ) from error
    equations = list(_equations(program.jaxpr))
    if not jax.config.jax_enable_x64 and any(map(_draws_64_bits, equations)):
        raise UnsupportedError(
            f"{name!r} runs in double precision, where a key gives other random numbers than in "
            f"the rest of this program. Draw them outside and pass them as an argument, or {_X64}."
        )
    for equation in equations:
        primitive = equation.primitive.name
        is_innermost = not any(core.jaxprs_in_params(equation.params))
        if primitive in _CALLBACKS or (
            equation.effects and is_innermost and primitive not in _PRINTING
        ):
            raise UnsupportedError(
                f"{name!r} has a state or calls back into Python (in {primitive}), so a replay "
                f"might not be the recorded function. Run that part on the tape, or as a "
                f"tapekit.primitive."
            )
    if any(map(_has_users_rule, equations)):
        return _Jaxprs(name, program, fixed=taped)
    return _shared(_Keyed((name, program.key, *map(_key, program.constants)), (name, program)))


@dataclass(frozen=True)
class _Keyed:
    """A value that a cache knows by its key."""

    key: Hashable
    value: Any = field(compare=False)


@lru_cache(maxsize=32)
def _shared(keyed: _Keyed) -> Trace:
    """The steps of a time loop share the jaxprs of their derivatives."""
    return _Jaxprs(*keyed.value)


@lru_cache(maxsize=128)
def _compiled(keyed: _Keyed) -> Any:
    return jax.jit(partial(jax.core.eval_jaxpr, keyed.value))


class _Program:
    """A jaxpr from arrays to a list of arrays, with copies of the arrays that it closes over."""

    def __init__(self, function: OnTensors, inputs: list[Any]) -> None:
        with jax.enable_x64(True):
            closed = jax.make_jaxpr(function)(*inputs)
            closed = _frozen(closed)
        self.jaxpr, self.constants, self.inputs = closed.jaxpr, closed.consts, inputs
        self.outputs = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in closed.out_avals]
        self.key = _key(self.jaxpr)
        self._compiled = _compiled(_Keyed(self.key, self.jaxpr))

    def on_tracers(self, *xs: Any) -> list[Any]:
        return list(jax.core.eval_jaxpr(self.jaxpr, self.constants, *xs))

    def __call__(self, xs: Values) -> Values:
        _require_a_thread()
        arrays = [np.asarray(x, spec.dtype) for x, spec in zip(xs, self.inputs)]
        with jax.enable_x64(True):
            return list(map(np.array, self._compiled(self.constants, *arrays)))


class _Jaxprs(Trace):
    framework, conjugates = "JAX", False

    def __init__(self, name: str, forward: _Program, fixed: Mask | None = None) -> None:
        """With `fixed`, all derivatives are by those inputs, and are traced at once.

        JAX would run a user's own rule only when it is needed, and its closure may change.
        """
        self.name, self._forward = name, forward
        self.continuous = list(map(_is_continuous, forward.outputs))
        values = (v.aval for equation in _equations(forward.jaxpr) for v in equation.outvars)
        self.is_double = all(jnp.finfo(v.dtype).bits == 64 for v in filter(_is_continuous, values))
        self._fixed = fixed and tuple(map(all, zip(fixed, map(_is_continuous, forward.inputs))))
        self._rules: dict[tuple[str, Mask], _Program] = {}
        for rule in _RULES if self._fixed and any(self._fixed) else ():
            with suppress(MissingRuleError):
                self._program(rule, self._fixed or ())

    def apply(self, xs: Values) -> Values:
        return self._forward(xs)

    def jvp(self, xs: Values, active: Mask) -> LinearMap:
        program = self._program("jvp", active)
        return lambda ts: program([*xs, *self._tangents(ts, xs, active)])

    def vjp(self, xs: Values, active: Mask) -> LinearMap:
        program = self._program("vjp", active)
        return lambda gs: self._chosen(program([*xs, *gs]), active)

    def hvp(self, xs: Values, active: Mask, gs: Values) -> LinearMap:
        program = self._program("hvp", active)
        return lambda ts: self._chosen(program([*xs, *gs, *self._tangents(ts, xs, active)]), active)

    def _tangents(self, ts: Values, xs: Values, active: Mask) -> Values:
        pairs = compress(zip(spread(ts, active), xs), self._fixed or active)
        return [np.zeros_like(x) if t is None else t for t, x in pairs]

    def _chosen(self, found: Values, active: Mask) -> Values:
        return list(compress(spread(found, self._fixed or active), active))

    def _program(self, rule: str, active: Mask) -> _Program:
        key = rule, self._fixed or active
        if key not in self._rules:
            try:
                self._rules[key] = self._derived(*key)
            except _NO_RULE as error:
                raise MissingRuleError(
                    f"JAX cannot give the {_RULES[rule]} of {self.name!r}: {error}"
                ) from None
        return self._rules[key]

    def _derived(self, rule: str, active: Mask) -> _Program:
        """It takes the inputs, then the cotangents and the tangents that the rule needs."""
        inputs = self._forward.inputs
        weights = [] if rule == "jvp" else list(compress(self._forward.outputs, self.continuous))
        tangents = [] if rule == "vjp" else list(compress(inputs, active))

        def derivative(*operands: Any) -> list[Any]:
            xs, rest = operands[: len(inputs)], list(operands[len(inputs) :])
            gs, ts, point = rest[: len(weights)], rest[len(weights) :], list(compress(xs, active))

            def outputs(varying: list[Any]) -> list[Any]:
                given = [x if v is None else v for x, v in zip(xs, spread(varying, active))]
                return list(compress(self._forward.on_tracers(*given), self.continuous))

            def gradient(varying: list[Any]) -> list[Any]:
                return list(jax.vjp(outputs, varying)[1](gs)[0])

            if rule == "vjp":
                return gradient(point)
            return _along(outputs if rule == "jvp" else gradient, point, ts)

        return _Program(derivative, [*inputs, *weights, *tangents])


def _require_a_thread() -> None:
    held = threads.held("JAX")
    if held and held >= max(threads.pool_size("PJRT_NPROC", "NPROC"), jax.local_device_count()):
        raise UnsupportedError(
            f"jax.call inside as_function inside a compiled program needs more threads than that "
            f"program has devices. Start Python with PJRT_NPROC={held + 1} in its environment."
        )


def _frozen(value: Any) -> Any:
    """With copies of the arrays that it closes over, also in the jitted functions that it calls."""
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    if isinstance(value, core.ClosedJaxpr):
        copies = [c if isinstance(c, jax.Ref) else jnp.array(c) for c in value.consts]
        # The user may write into the originals next.
        return core.ClosedJaxpr(_frozen(value.jaxpr), jax.block_until_ready(copies))
    if not isinstance(value, core.Jaxpr):
        return value
    equations = [
        equation.replace(params={name: _frozen(each) for name, each in equation.params.items()})
        if any(core.jaxprs_in_params(equation.params))
        else equation
        for equation in value.eqns
    ]
    return value.replace(eqns=equations)


def _along(function: Callable[[Any], Any], point: list[Any], ts: list[Any]) -> list[Any]:
    """The tangent. A `custom_vjp` has no forward mode, but its gradient has a transpose."""
    if not _has_custom_vjp(jax.make_jaxpr(function)(point).jaxpr):
        return list(jax.jvp(function, (point,), (ts,))[1])
    ys, vjp = jax.vjp(function, point)
    return list(jax.vjp(vjp, list(map(jnp.zeros_like, ys)))[1]((ts,))[0])


def _has_custom_vjp(jaxpr: Any) -> bool:
    return any(equation.primitive.name == "custom_vjp_call" for equation in _equations(jaxpr))


def _draws_64_bits(equation: Any) -> bool:
    """Or takes a seed that JAX would cut to 32 bits without `jax_enable_x64`."""
    primitive = equation.primitive.name
    if primitive == "random_seed":
        return bool(np.any(np.int64(getattr(equation.invars[0], "val", 0)) >> 32))
    is_draw = primitive in ("random_bits", "random_gamma")
    return is_draw and equation.outvars[0].aval.dtype.itemsize == 8


def _is_continuous(value: Any) -> bool:
    return hasattr(value, "dtype") and bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _source(equation: Any) -> str:
    """The name, file and line of a function that has a custom rule."""
    return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info)


def _has_users_rule(equation: Any) -> bool:
    is_custom = equation.primitive.name in _CUSTOM
    return is_custom and str(Path(jax.__file__).parent / "_src") not in _source(equation)


def _key(value: Any) -> Hashable:
    """Equal for jaxprs that compute the same. JAX itself compares them by identity."""
    if isinstance(value, core.ClosedJaxpr):
        return _key(value.jaxpr), _key(list(value.consts))
    if isinstance(value, core.Jaxpr):
        return _key_of_jaxpr(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        return array.dtype, array.shape, sha256(array.tobytes()).digest()
    return repr(value) if isinstance(value, float | complex) else value  # -0.0 is not 0.0.


def _key_of_jaxpr(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (
                v.aval,
                _key(v.val) if isinstance(v, core.Literal) else numbers.setdefault(v, len(numbers)),
            )
            for v in variables
        )

    parts = [atoms(jaxpr.constvars), atoms(jaxpr.invars)]
    for equation in jaxpr.eqns:
        settings = sorted(equation.params.items())
        if equation.primitive.name in _CUSTOM:  # Its rules are new objects in each trace.
            settings = [_source(equation), equation.params["call_jaxpr"]]
        parts += [
            equation.primitive,
            _key(settings),
            atoms(equation.invars),
            atoms(equation.outvars),
        ]
    return *parts, atoms(jaxpr.outvars)
