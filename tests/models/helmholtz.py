"""Scattering by a lens, with a damping layer at the boundary and a line of receivers."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

n, frequency = 12, 9.0
h = 1 / (n + 1)
X, Y = np.meshgrid(np.arange(1, n + 1) * h, np.arange(1, n + 1) * h, indexing="ij")
damping = 40 * np.maximum(np.maximum(abs(X - 0.5), abs(Y - 0.5)) - 0.3, 0) ** 2

start = 1 + 0.2 * np.exp(-30 * ((X[3:-3, 3:-3] - 0.5) ** 2 + (Y[3:-3, 3:-3] - 0.5) ** 2))


def model(lens):
    speed = np.ones((n, n))
    speed[3:-3, 3:-3] = lens
    k2 = np.zeros((n, n), dtype=complex)
    k2.real = (frequency / speed) ** 2
    k2.imag = damping * k2.real

    D = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(n, n)) / h**2
    laplacian = sparse.kron(D, sparse.identity(n)) + sparse.kron(sparse.identity(n), D)
    lu = splu((laplacian + sparse.diags(k2.ravel())).tocsc())

    data = np.zeros((2, n), dtype=np.complex128)
    for shot, j in enumerate((3, 8)):
        b = np.zeros((n, n), dtype=complex)
        b[2, j] = -np.exp(0.3j * shot) / h**2
        data[shot] = lu.solve(b.flatten()).reshape(n, n)[-3]
    residual = data - 0.1 * np.exp(1j * frequency * Y[-3])
    return 0.5 * np.vdot(residual, residual).real + np.sum(np.abs(data) ** 2)
