"""The intermediate representation: a `Function` of nodes, each of which applies an `Op`.

Begin with `function` and `op`. A `builder` makes new functions. `calls` and `scan` nest them, and
`loops` finds the iterations of a recorded loop, so that they become calls of one body. `pruning`
removes dead code and finds where values die.

`types` has the common aliases. `ownership`, `packed` and `collector` save memory and time.
"""
