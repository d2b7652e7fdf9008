"""ODE integration as one operation on the tape. Users reach it as `tapekit.scipy.integrate`.

One adaptive loop integrates the solution, and also each derivative: a tangent or adjoint equation.
A *switch* is a comparison, a sign or the like in the right-hand side, and its value is its *mode*.
Within a step each switch is held in its mode, so that all these equations are smooth. The run is
cut where a switch changes, and the shift of that time adds a term to each derivative.

Read it in this order:

1. `recording` captures the right-hand side for a `problem`, and puts the `ops` on the tape.
   `results` is what `solve_ivp` returns.
2. `smooth` rewrites the right-hand side, with `expressions`, so that its `switches` are held. It
   also finds the `features` that steps must not skip. A *regime* of the `right_side` is one such
   function with its modes.
3. `programs` are that function and its derivatives on flat vectors: interpreted, split into
   `scalars` where that is faster, or `native`.
4. `stepping` is the adaptive loop, with the `explicit` and `radau` steps of the `methods`, the
   `stage_solvers` and a `monitor`. The same code runs as Python and as machine code. An
   `integrator` sets it up.
5. A `trajectory` is the forward run. `marching` takes it through the `crossings` of switches, and
   fills its `history`.
6. `derivatives` chooses the `sweeps`, whose tolerances are in `scales`. Where a time moves, they
   apply `maps`: the functions of `shifts`, on the `surfaces` that were crossed.
7. Three checks keep a derivative from being wrong: `loose` for switches on whole fields,
   `hidden_jumps` for jumps inside other operations, and `slivers` for shortcuts at rest.
"""
