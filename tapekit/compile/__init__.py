"""`f.compile()`: rewrites a recording so that its repeated parts are compiled calls, and runs it.

A *unit* is a run of nodes, such as one turn of a loop. A *family* is all units with the same
structure, and a *segment* is the compiled call that they share. Begin at `building`, which does
these steps:

1. `rolling` leaves out most turns of a long loop, and later puts a scan in their place.
2. `layout` divides the replay into units, and `families` groups them.
3. `specialising` writes each family's `body`, from the `decompositions` of its operations. These
   are in `products`, `matrices`, `solves`, `fourier`, `queries`, `integers` and `complexes`.
   `steady` finds entries that are always zero.
4. A `segment` calls such a body, and `fusing` puts the segments in place of the nodes. Derivatives
   come from `ad/` and are segments too. `saving` chooses what they store and what they recompute.
5. The `executable` runs the result with `backends/native/`. `point` takes derivatives from it, with
   the interpreter as a fallback, and `report` describes it.

`closures` compiles the residual of a nonlinear solve, with `segmenting` and `jacobians`.
"""
