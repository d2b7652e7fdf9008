"""pyadjoint's interface: the tape, its blocks and sub-tapes, and functionals on it.

Begin with `tape` and `functional`, which users see. A tape's `recorder` turns its blocks into a
graph, `variables` tie pyadjoint's block variables to the store, and a `path` is the part of the
graph that a call replays or differentiates. The rest, by job:

- Parts of `Tape`: `sweeping` with its `seeded` sweeps, `relevance`, and `viewing`. `working` pushes
  a tape, an `adapter` serves one of pyadjoint's own, and `internals` touches what is private there.
- Blocks: `blocks`, pyadjoint's on `floats`, and sub-tapes in `groups`, `tape_block` and `merging`.
- Parts of a functional: its `arguments`, what happens around its `calls`, `compiling`, and the
  forms in `drivers`, `flat`, `operators` and `taylor`. `extraction` copies a path out.
- Refusals: `validation`, `lost_paths`, caught errors in `mishaps`, `null_spaces`, and a
  functional's own `results` in a recording, at which a program may take `looks`.
"""
