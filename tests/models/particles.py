"""A star of smoothed particles. Each particle is at a distance of zero from itself."""

import numpy as np
from scipy.special import gamma

start = [0.1, 2.0, 1.0]  # Stiffness, gravity and damping.


def separations(positions):
    return [column.reshape(-1, 1) - column for column in positions.T]


def model(parameters):
    k, gravity, damping = parameters
    positions = np.random.default_rng(42).normal(size=(12, 3))
    velocities, h, m = np.zeros(positions.shape), 0.8, gamma(1 + damping) / 6
    for _ in range(4):
        dx, dy, dz = separations(positions)
        r = np.sqrt(dx**2 + dy**2 + dz**2)
        kernel = np.exp(-(r**2) / h**2) / (h * np.sqrt(np.pi)) ** 3
        density = np.sum(m * kernel, 1).reshape(-1, 1)
        pressure = k * density**3
        push = 2 * m * kernel / h**2 * (pressure / density**2 + pressure.T / density.T**2)
        accelerations = np.column_stack([np.sum(push * d, 1) for d in (dx, dy, dz)])
        accelerations -= gravity * positions + damping * velocities
        velocities += 0.1 * accelerations
        positions += 0.1 * velocities
    return np.sum(positions**2)
