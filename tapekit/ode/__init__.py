"""Differential equations in time, as one operation. `tapekit.scipy.integrate` is its face.

One adaptive loop integrates the solution and each of its derivatives, which are equations too.
Switches are held still within a step, so that all these equations are smooth. The run is cut where
one changes side, and what the shift of that time adds to a derivative is a map of its own.

1. `recording` captures the right-hand side and puts the `ops` on the tape. `results` is what
   `solve_ivp` returns.
2. `smooth` holds a recording's `switches` in their modes, and names its `features`. A regime of
   the `right_side` is one such form with its modes.
3. `programs` are that function and its derivatives on flat vectors: interpreted, on `scalars` where
   that is faster, or `native`.
4. `stepping` is the loop, with `explicit` and `radau` steps, `shifted` solves and a `lookout`. This
   text runs as Python and as machine code. An `integrator` sets it up.
5. A `trajectory` is the forward run. `marching` finds its `crossings`, and fills its `history`.
   `loose` says whether the switches of a field may stay unlocated.
6. `derivatives` chooses the `sweeps`, whose tolerances are in `scales`. At moving times they apply
   `maps`, which are the functions of `shifts` on the `surfaces` of a crossing.
"""
