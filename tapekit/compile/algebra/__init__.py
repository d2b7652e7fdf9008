"""Operations as whole-array expressions, and their derivatives.

`terms` are made of scalar `functions`, and of reads and updates through `windows`. `calculus`
differentiates them, with the interpreter's own partials run on `symbols`. To compile one more
operation, give it a `form` in the table of `forms`.
"""
