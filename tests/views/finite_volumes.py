"""Burgers' equation by finite volumes, as a user writes it: without a single label."""

import numpy as np

import tapekit as tk


def minmod(a, b):
    return np.maximum(np.minimum(a, b), 0) + np.minimum(np.maximum(a, b), 0)


def reconstruct(u):
    jump = np.roll(u, -1) - u
    slope = minmod(np.roll(jump, 1), jump)
    return u + slope / 2, np.roll(u - slope / 2, -1)


def flux(u):
    return u**2 / 2


def rusanov(left, right):
    speed = np.maximum(abs(left), abs(right))
    return (flux(left) + flux(right) - speed * (right - left)) / 2


def step(u, courant):
    left, right = reconstruct(u)
    F = rusanov(left, right)
    return u - courant * (F - np.roll(F, 1))


def record(n_steps=200, n=50):
    with tk.push_tape():
        u = u0 = tk.array(1.5 + np.sin(2 * np.pi * (np.arange(n) + 0.3) / n))
        for _ in range(n_steps):
            u = step(u, 0.2)
        energy = np.sum(u**2) / n
    return tk.ReducedFunctional(energy, tk.Control(u0))
