"""Steady nonlinear conduction, in the style of Fortran: loops over entries, until they settle."""

from numpy import array, empty, exp, linspace, ones, zeros

n = 8

start = array([0.4, 2.0, 0.5])


def thomas(a, b, c, d):
    b, d, solution = b.copy(), d.copy(), empty(len(d))
    for i in range(1, len(d)):
        factor = a[i] / b[i - 1]
        b[i] -= factor * c[i - 1]
        d[i] -= factor * d[i - 1]
    solution[-1] = d[-1] / b[-1]
    for i in reversed(range(len(d) - 1)):
        solution[i] = (d[i] - c[i] * solution[i + 1]) / b[i]
    return solution


def model(parameters):
    beta, heating, wall = parameters
    T = linspace(0, wall, n)
    a, b, c, d = zeros(n), ones(n), zeros(n), zeros(n)
    change = 1
    while change > 3e-3:
        for i in range(1, n - 1):
            a[i] = -exp(beta * (T[i - 1] + T[i]) / 2)
            c[i] = -exp(beta * (T[i + 1] + T[i]) / 2)
            b[i] = -a[i] - c[i]
            d[i] = heating / (n - 1) ** 2
        d[n - 1] = wall
        new = thomas(a, b, c, d)
        change = abs(new - T).max()
        T[:] = new
    return sum(t**2 for t in T)
