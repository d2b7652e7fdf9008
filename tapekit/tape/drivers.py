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
    """The gradient of `J` by the controls `m`, at the current point.

    Args:
        J: A taped value, or a list of them.
        m: A `Control`, or a list of them.
        tape: The tape, if it is not the one that recorded `J`.
        adj_value: The weights of the outputs. A number weighs all entries alike.
        apply_riesz: Whether each control's Riesz map is applied. An array has none.

    Returns:
        A value like each control.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> tk.compute_derivative(J, tk.Control(x))
    12.0
    """
    functional, memory = _functional(J, m, tape)
    result = functional.derivative(adj_value, apply_riesz)
    memory["weights"] = functional._weighed
    return result


def compute_gradient(
    J: Any, m: Any, tape: Any = None, adj_value: Any = 1.0, apply_riesz: bool = True
) -> Any:
    """`compute_derivative`, with the Riesz map applied unless told otherwise.

    Args:
        J: A taped value, or a list of them.
        m: A `Control`, or a list of them.
        tape: The tape, if it is not the one that recorded `J`.
        adj_value: The weights of the outputs. A number weighs all entries alike.
        apply_riesz: Whether each control's Riesz map is applied. An array has none.

    Returns:
        A value like each control.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> tk.compute_gradient(J, tk.Control(x))
    12.0
    """
    return compute_derivative(J, m, tape, adj_value, apply_riesz)


def compute_tlm(J: Any, m: Any, m_dot: Any, tape: Any = None) -> Any:
    """The derivative of `J` along `m_dot`.

    Args:
        J: A taped value, or a list of them.
        m: A `Control`, or a list of them.
        m_dot: A direction for each control.
        tape: The tape, if it is not the one that recorded `J`.

    Returns:
        A value like each output.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> tk.compute_tlm(J, tk.Control(x), 0.5)
    6.0
    """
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
    """The Hessian action on `m_dot`, with the weights of `compute_derivative` at this point.

    Args:
        J: A taped value, or a list of them.
        m: A `Control`, or a list of them.
        m_dot: A direction for each control.
        hessian_input: Further weights, whose gradient is added.
        tape: The tape, if it is not the one that recorded `J`.
        evaluate_tlm: If False, `m_dot` may be None, and is then the last direction.
        apply_riesz: Whether each control's Riesz map is applied. An array has none.

    Returns:
        A value like each control.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> tk.compute_hessian(J, tk.Control(x), 0.5)
    6.0
    """
    functional, memory = _functional(J, m, tape)
    functional._last_direction = memory.get("direction")
    functional._weighed = memory.get("weights", functional._weighed)
    return functional.hessian(m_dot, hessian_input, evaluate_tlm, apply_riesz)


def compute_jacobian(J: Any, m: Any, tape: Any = None, sparse: bool = False) -> Any:
    """The Jacobian, laid out as `ReducedFunctional.jacobian` gives it.

    Args:
        J: A taped value, or a list of them.
        m: A `Control`, or a list of them.
        tape: The tape, if it is not the one that recorded `J`.
        sparse: Whether each block is a CSR array.

    Returns:
        An array of shape `J.shape + m.shape`. Lists give nested lists, `[output][control]`.

    >>> import tapekit as tk
    >>> with tk.push_tape():
    ...     x = tk.array(2.0)
    ...     J = x**3
    >>> tk.compute_jacobian(J, tk.Control(x))
    12.0
    """
    return ReducedFunctional(J, m, tape=tape).jacobian(sparse)
