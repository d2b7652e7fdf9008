"""The taped array types, with NumPy's dispatch, views and writes.

Begin with `array`, the class. An operation on it passes through these:

- `ufuncs`, `dispatch`, `indexing` and `methods` receive NumPy's calls. They find the taped versions
  of `functions/` in the `registry`, and taped values among the arguments with `nests`.
- `lifting` turns each operand into an `Array` or a plain value.
- `recording` applies the operation and adds its node. `variable` is what pyadjoint sees of the
  result, and `vector` what its optimisers do with one.
- `writing` changes an array, and `views` lets its views follow. `aliases` has the arrays without
  axes, and `forms` gives results NumPy's memory order.

These keep a derivative from being lost unseen:

- `escapes` guards or refuses each conversion to a plain value. `callers` tells it who is asking,
  and `remedies` what to advise. `files` follows what is saved and read back.
- `plain_types` lets a program take the branches that it takes when plain.
- `paused` follows writes while recording is off, `origins` all that is computed off the tape, and
  `unread_controls` finds controls that a model has bypassed.

The rest builds on those: `buffers` and `constructors` for `tapekit.numpy`, `matrices` for
`np.matrix`, `sparse/`, a user's `primitive`, and the `capture` of a function that a solver calls.
"""

# `array` comes first: its methods call the other modules, which all need its class.
from tapekit.arrays import array, functions

__all__ = ["array", "functions"]
