"""A plane truss, assembled bar by bar into a dense matrix, as in a first course on elements."""

import math

import numpy as np

nodes = np.array([[0.0, 0], [1, 0], [2, 0], [0.5, 1], [1.5, 1]])
bars = [(0, 1), (1, 2), (0, 3), (1, 3), (1, 4), (2, 4), (3, 4)]

start = np.array([1.0] * len(bars) + [0.9, 1.1])  # The areas, and the heights of the top nodes.


def model(design):
    areas, heights = np.split(design, [len(bars)])
    xy = nodes.copy()
    xy[3:, 1] = heights
    K, weight = np.zeros([2 * len(xy)] * 2), 0
    for area, (i, j) in zip(areas, bars):
        length = np.linalg.norm(xy[j] - xy[i])
        c, s = (xy[j] - xy[i]) / length
        direction = np.array([[-c, -s, c, s]])
        dofs = [2 * i, 2 * i + 1, 2 * j, 2 * j + 1]
        K[np.ix_(dofs, dofs)] += area / length * direction.T.dot(direction)
        weight += area * length
    load = np.zeros(len(K))
    load[3] = -math.sqrt(2)
    load[1::2] -= 0.01 * weight
    for held in (0, 1, 5):
        K[held, :] = K[:, held] = load[held] = 0
        K[held, held] = 1
    return load @ np.linalg.solve(K, load) + 0.1 * weight
