"""Richards' equation in a soil column, with a class for the soil and a table for the rain."""

from dataclasses import dataclass

import numpy as np
from scipy.integrate import simpson
from scipy.interpolate import interp1d
from scipy.linalg import solve_banded

start = [2.0, 1.6, 0.3]


@dataclass
class Soil:
    alpha: float
    n: float

    def saturation(self, h):
        return np.where(h < 0, (1 + np.abs(self.alpha * h) ** self.n) ** (1 / self.n - 1), 1.0)

    def conductivity(self, h):
        m, S = 1 - 1 / self.n, self.saturation(h)
        return S**0.5 * (1 - (1 - S ** (1 / m)) ** m) ** 2


def model(parameters):
    soil, rain = Soil(*parameters[:2]), interp1d([0, 0.5, 1], [0, parameters[2], 0])
    z = np.linspace(0, 1, 12)
    h = -1 - z
    for t in np.arange(0.2, 1, 0.3):
        old = soil.saturation(h)
        for _ in range(2):
            K = soil.conductivity(h)
            faces = 20 * (K[1:] + K[:-1])
            bands = np.zeros((3, len(z)))
            bands[1] = 1
            bands[1, 1:] += faces
            bands[1, :-1] += faces
            bands[0, 1:] = bands[2, :-1] = -faces
            b = h - (soil.saturation(h) - old)
            b[-1] += rain(t)
            h = solve_banded((1, 1), bands, b)
    return simpson(soil.saturation(h), x=z)
