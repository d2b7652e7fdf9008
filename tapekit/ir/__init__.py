"""The one form of a program: a `Function` of nodes, each of which applies an `Op`.

Begin with `function`. A `builder` makes new ones, and `calls` nest them. `loops` finds the turns
of loops, which become calls of one body. `pruning` drops dead code and finds where values die.
"""
