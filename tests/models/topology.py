"""SIMP topology optimisation of half an MBB beam: its compliance, after a density filter."""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.linalg import spsolve

nelx, nely, rmin, penal = 8, 4, 1.6, 3.0
Emin, Emax, nu = 1e-3, 1.0, 0.3
ndof = 2 * (nelx + 1) * (nely + 1)


def element_stiffness():
    D = np.array([[1, nu, 0], [nu, 1, 0], [0, 0, (1 - nu) / 2]]) / (1 - nu**2)
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    KE = np.zeros((8, 8))
    for xi, eta in corners / np.sqrt(3):
        B = np.zeros((3, 8))
        B[0, 0::2] = B[2, 1::2] = corners[:, 0] * (1 + eta * corners[:, 1]) / 2
        B[1, 1::2] = B[2, 0::2] = corners[:, 1] * (1 + xi * corners[:, 0]) / 2
        KE += B.T @ D @ B / 4
    return KE


KE = element_stiffness()
edof = np.zeros((nelx * nely, 8), dtype=int)
for elx in range(nelx):
    for ely in range(nely):
        n1, n2 = (nely + 1) * elx + ely, (nely + 1) * (elx + 1) + ely
        edof[ely + elx * nely, :] = 2 * np.repeat([n1 + 1, n2 + 1, n2, n1], 2) + [0, 1] * 4
iK = np.kron(edof, np.ones((8, 1))).flatten()
jK = np.kron(edof, np.ones((1, 8))).flatten()

size = nelx * nely * 9
iH, jH, sH = np.zeros(size), np.zeros(size), np.zeros(size)
count = 0
for i in range(nelx):
    for j in range(nely):
        for k in range(max(i - 1, 0), min(i + 2, nelx)):
            for m in range(max(j - 1, 0), min(j + 2, nely)):
                iH[count], jH[count] = i * nely + j, k * nely + m
                sH[count] = np.maximum(0.0, rmin - np.sqrt((i - k) ** 2 + (j - m) ** 2))
                count += 1
H = coo_matrix((sH, (iH, jH)), shape=(nelx * nely, nelx * nely)).tocsc()
Hs = H.sum(1)

dofs = np.arange(ndof)
fixed = np.union1d(dofs[0 : 2 * (nely + 1) : 2], np.array([ndof - 1]))
free = np.setdiff1d(dofs, fixed)
f = np.zeros((ndof, 1))
f[1, 0] = -1

start = 0.5 + 0.1 * np.sin(np.arange(nelx * nely))


def model(x):
    xPhys, u, ce = np.ones(nelx * nely), np.zeros((ndof, 1)), np.ones(nelx * nely)
    xPhys[:] = np.asarray(H * x[np.newaxis].T / Hs)[:, 0]
    E = Emin + xPhys**penal * (Emax - Emin)
    sK = (KE.flatten()[np.newaxis].T * E).flatten(order="F")
    K = coo_matrix((sK, (iK, jK)), shape=(ndof, ndof)).tocsc()
    K = K[free, :][:, free]
    u[free, 0] = spsolve(K, f[free, 0])
    ue = u[edof].reshape(nelx * nely, 8)
    ce[:] = (np.dot(ue, KE) * ue).sum(1)
    return (E * ce).sum()
