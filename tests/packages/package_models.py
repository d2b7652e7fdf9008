"""Models of two public packages. As a script, it prints differences of one with no hook."""

import json
import sys

import discretize
import fdtd
import numpy as np
from scipy.sparse.linalg import spsolve

STEP = 1e-4
DIRECTION = [1.0, -0.5, 0.7]


def resistivity(m):
    """The voltages over a layered earth, on a grid of which one width is a parameter too."""
    mesh = discretize.TensorMesh([np.array([1.0, m[2], 1.0, 2.0, 1.0]), np.ones(4)])
    x, z = mesh.cell_centers.T
    conductivity = np.exp(m[0] * np.sin(x) + m[1] * z / 4)
    gradient = mesh.nodal_gradient
    matrix = gradient.T @ mesh.get_edge_inner_product(conductivity) @ gradient
    matrix += discretize.utils.sdiag(mesh.average_node_to_cell.T @ mesh.cell_volumes)
    current = np.zeros(mesh.n_nodes)
    current[[-5, -2]] = 1, -1
    return np.sum(spsolve(matrix.tocsc(), current) ** 2)


def tree(m):
    """Darcy flow on a quadtree, whose class is compiled by Cython."""
    mesh = discretize.TreeMesh([8, 8], diagonal_balance=False)
    mesh.refine_ball(np.array([0.5, 0.5]), 0.2, 3)
    x, y = mesh.cell_centers.T
    mass = mesh.get_face_inner_product(np.exp(m[0] * x + m[1] * y), invert_matrix=True)
    divergence = discretize.utils.sdiag(mesh.cell_volumes) @ mesh.face_divergence
    pressure = spsolve((divergence @ mass @ divergence.T).tocsc(), mesh.cell_volumes * (x + m[2]))
    return 1e3 * np.sum(pressure**2)


def waveguide(m):
    """What a detector sees behind a lossy slab and a clear one, between absorbing layers."""
    grid = fdtd.Grid((28, 12, 1), grid_spacing=1e-7)
    grid[:4, :, :], grid[-4:, :, :] = fdtd.PML(), fdtd.PML()
    grid[:, 0, :] = fdtd.PeriodicBoundary()
    grid[8, 3:9, 0] = fdtd.LineSource(period=12, amplitude=m[2])
    grid[11:14, 3:9, 0] = fdtd.Object(permittivity=1 + m[0])
    grid[15:18, 2:10, 0] = fdtd.AbsorbingObject(permittivity=2.0, conductivity=3e3 * m[1])
    grid[20, 3:9, 0] = fdtd.LineDetector(name="detector")
    grid.run(40, progress_bar=False)
    return np.sum(np.array(grid.detector.E) ** 2)


def differences(model, point):
    point, direction = np.array(point), STEP * np.array(DIRECTION)

    def gradient(at):
        return np.array([model(at + h) - model(at - h) for h in STEP * np.eye(3)]) / (2 * STEP)

    action = (gradient(point + direction) - gradient(point - direction)) / (2 * STEP)
    return [float(model(point)), gradient(point).tolist(), action.tolist()]


if __name__ == "__main__":
    print(json.dumps(differences(globals()[sys.argv[1]], json.loads(sys.argv[2]))))
