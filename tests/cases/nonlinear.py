import numpy as np
from checker import case, positive

import tapekit as tk

SOLVE = {"skip": "complex broadcast"}

CASES = [
    case(
        lambda a, b: tk.solve_nonlinear(lambda u: a * u**3 - b, np.ones(np.shape(a))),
        positive((3,)),
        positive((3,)),
        plain=lambda a, b: (b / a) ** (1 / 3),
        **SOLVE,
    ),
    case(
        lambda a: tk.solve_nonlinear(lambda u: np.exp(u) - a, 0 * a, warm_start=True),
        positive(),
        plain=np.log,
        **SOLVE,
    ),
]
