"""One-call forms of a functional's derivatives, with pyadjoint's signatures."""

from __future__ import annotations

from typing import Any

from tapekit.tape.functional import ReducedFunctional


def _functional(J: Any, m: Any, tape: Any) -> tuple[ReducedFunctional, dict[str, Any]]:
    """A functional, and what earlier calls for the same outputs left for it."""
    functional = ReducedFunctional(J, m, tape=tape)
    memory = functional._recorder.notes.setdefault(("one call", functional._outputs), {})
    return functional, memory


def compute_derivative(
    J: Any, m: Any, tape: Any = None, adj_value: Any = 1.0, apply_riesz: bool = False
) -> Any:
    """The gradient of `J` by the controls `m`, at the current point."""
    functional, memory = _functional(J, m, tape)
    result = functional.derivative(adj_value, apply_riesz)
    memory["weights"] = functional._weighed
    return result


def compute_gradient(
    J: Any, m: Any, tape: Any = None, adj_value: Any = 1.0, apply_riesz: bool = True
) -> Any:
    """`compute_derivative`, with the Riesz map applied unless told otherwise."""
    return compute_derivative(J, m, tape, adj_value, apply_riesz)


def compute_tlm(J: Any, m: Any, m_dot: Any, tape: Any = None) -> Any:
    """The derivative of `J` along `m_dot`."""
    functional, memory = _functional(J, m, tape)
    result = functional.tlm(m_dot)
    memory["direction"] = functional._last_direction
    return result


def compute_hessian(
    J: Any,
    m: Any,
    m_dot: Any,
    hessian_input: Any = None,
    tape: Any = None,
    evaluate_tlm: bool = True,
    apply_riesz: bool = False,
) -> Any:
    """The Hessian action on `m_dot`, with the weights of `compute_derivative` at this point."""
    functional, memory = _functional(J, m, tape)
    functional._last_direction = memory.get("direction")
    functional._weighed = memory.get("weights", functional._weighed)
    return functional.hessian(m_dot, hessian_input, evaluate_tlm, apply_riesz)


def compute_jacobian(J: Any, m: Any, tape: Any = None, sparse: bool = False) -> Any:
    """The Jacobian, laid out as `ReducedFunctional.jacobian` gives it."""
    return ReducedFunctional(J, m, tape=tape).jacobian(sparse)
