"""Burgers' equation by a dealiased Fourier method, with an integrating factor and RK4."""

import numpy as np
from numpy.fft import fft, fftfreq, ifft

N, nt, dt = 32, 10, 0.02
x = 2 * np.pi * np.arange(N) / N
k = fftfreq(N, 1 / N)
aliased = np.abs(k) > N / 3

start = np.concatenate([np.sin(x) + 0.3 * np.cos(2 * x), [0.1]])  # The state, and the viscosity.


def rate(u_hat):
    flux = fft(np.real(ifft(u_hat)) ** 2)
    flux[aliased] = 0
    return -0.5j * k * flux


def model(parameters):
    u0, nu = parameters[:N], parameters[N]
    E = np.exp(-nu * k**2 * dt / 2)
    U = np.zeros((nt + 1, N), dtype=complex)
    U[0, :] = fft(u0)
    for n in range(nt):
        v = U[n, :]
        a = dt * rate(v)
        b = dt * rate(E * (v + a / 2))
        c = dt * rate(E * v + b / 2)
        d = dt * rate(E**2 * v + E * c)
        U[n + 1, :] = E**2 * v + (E**2 * a + 2 * E * (b + c) + d) / 6
    u = ifft(U, axis=1).real
    return np.mean((u[-1] - np.sin(x - 0.3)) ** 2) + dt * np.sum(u**4) / N
