import numpy as np
from checker import case

import tapekit as tk

AS_IT_IS = "0-d empty broadcast narrow complex"


def energy(u, k):
    is_guarded = np.sum(u * u) + 1 > 0
    return np.sum(np.sin(k * u) * u[::-1]) if is_guarded else 0.0


def force(u, k):
    return tk.value_and_grad(lambda u: energy(u, k))(u)


def stiffness(u, k):
    return tk.hessian(energy)(u, k), tk.jacobian(lambda u: np.cumsum(k * u) ** 2)(u)


CASES = [case(force, (2,), (), skip=AS_IT_IS), case(stiffness, (2,), (), skip=AS_IT_IS)]
