"""The recording as a flat dataflow graph: nodes, and the slots of the values between them.

Begin with `graph`, and with `wiring`, which says what reads what. Both keep their data in
`columns`.

- `flow` finds what depends on what in bulk, and `repeats` finds common subexpressions.
- `origins` follows values that were computed off the tape.
- For errors and pictures, each node has a `place`, and the `calls` that were running, which `logs`
  packs. `statements` reads the source text, and `levels` merges all that into one path.
- `spelling` reads the bytecode around a node, such as whether a test is an `assert`.
"""
