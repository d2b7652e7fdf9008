"""The taped array types, with NumPy's dispatch, views and writes.

The modules lie in layers, and each imports only from its own and from those listed before it.

1. What an array is. Begin with `array`, its state. `variable` is what pyadjoint sees of it, `views`
   says where a view lies in its root, and `nests` finds arrays among arguments. `registry` has the
   tables of taped functions. `callers` tells who is asking, and `plain_types` answers what class
   an array has, so that a program takes the branches that it takes when plain.
2. What happens off the tape. `origins` follows what is computed there, `paused` the writes, and
   `files` what is saved and read back. `unread_controls` finds controls that a model has bypassed.
3. Recording. `recording` applies an operation and adds its node. `lifting` turns each operand into
   an `Array` or a plain value. `aliases` has the arrays without axes, and `forms` gives results
   NumPy's memory order.
4. Leaving and changing an array. `escapes` guards or refuses each conversion to a plain value, in
   the words of `remedies`. `writing` changes an array, and `matrices` dresses one as `np.matrix`.
5. NumPy's calls. `dispatch`, `ufuncs`, `indexing` and `methods` receive them. `functions/` has the
   taped versions, and `buffers` and `constructors` those of `tapekit.numpy`. Beside them stand
   `sparse/`, a user's `primitive`, and the `capture` of a function that a solver calls.
6. `protocols` gives the class its operators, and all else that NumPy and pyadjoint call on it.

One module loads from below: `functions/special`, which needs only layer 3, waits for the first of
SciPy's ufuncs, since SciPy is heavy.
"""

# Importing these completes the class and fills the registry.
from tapekit.arrays import constructors, functions, protocols

__all__ = ["constructors", "functions", "protocols"]
