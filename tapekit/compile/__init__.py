"""Makes a function of a recording whose repeated parts are compiled calls, and runs it.

`building` starts the work, and `rolling` leaves most turns of a long loop out of it.
`point` takes derivatives from the result, and `report` describes it.

1. `layout` divides a replay at the turns of its loops. `families` groups the equal parts, and
   `specialising` tells a family's code from its data.
2. `body` makes a family's body, from the `decompositions` of its operations. `integers` keeps
   those exact, `complexes` and `fourier` add complex values and their transforms, and `steady`
   finds the zeros whose roots need no derivative.
3. A `segment` is a call of such a body. Its derivatives come from `ad/`, and are segments too.
   `saving` chooses what they do not compute again.
4. The `executable` runs each stage with `backends/native/`.

`matrices` and `solves` decompose sparse products and linear solves. `closures` compiles residuals,
with `segmenting` and `jacobians`.
"""
