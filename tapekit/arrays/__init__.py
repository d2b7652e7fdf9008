"""The taped array types, with NumPy's dispatch, views and writes.

These words are used throughout:

- *plain*: an ordinary number, ndarray or SciPy matrix.
- *taped*: an `Array` that can have a derivative. It is *live* while recording is on for it.
- *constant*, or *buffer*: an `Array` that is not taped yet, as from `tapekit.numpy.zeros`.
- *lifted*: an operand after `lift`, and so an `Array`, an ndarray or a NumPy scalar.
- *root* and *view*: an array that holds data, and one that shows a part of another.
- *origin*: what a value was computed from off the tape, by which a lost derivative is found.
- *guard*: a node which checks that a replay takes the path that the program took.

To follow one operation, read `protocols`, `ufuncs` and `recording`. The modules lie in layers, and
each imports only from its own and from those listed before it.

1. What an array is. `array` has its state, `variable` is what pyadjoint sees of it, and `views`
   says where a view lies in its root. `nests` finds arrays among arguments, and `registry` has the
   tables of taped functions. `callers` tells who is asking, and `plain_types` answers what class an
   array has. `scan_steps` and `python_functions` serve the functions that are recorded once.
2. What happens off the tape. `origins` follows what is computed there, `paused` the writes, and
   `files` what is saved and read back. `unread_controls` finds controls that a model has bypassed.
3. Recording. `recording` applies an operation and adds its node, and `lifting` prepares operands.
   `crossing` converts pyadjoint's other types. `aliases` has the arrays without axes, and
   `memory_order` lays results out as NumPy does. `untaped` and `temporaries` serve constants.
4. Leaving and changing an array. `escapes` guards or refuses each conversion to a plain value, with
   advice from `remedies` and `packages`. `writing` changes an array. `matrices` and `masked` stand
   in for `np.matrix` and `np.ma`.
5. Calls. `dispatch`, `ufuncs`, `indexing` and `methods` receive NumPy's, and `foreign` lets other
   operands have their turn. `functions/` has the taped versions, and `buffers` and `constructors`
   those of `tapekit.numpy`. `compiled`, `jitted` and `adapting` hand constants to compiled code.
   Beside them stand `sparse/`, a user's `primitive`, and the `capture` of a residual or the like.
6. `protocols` gives the class its operators, and all else that NumPy and pyadjoint call on it.

One module is imported from below: `functions/special` loads at the first of SciPy's ufuncs, since
SciPy is heavy.
"""

# Importing these completes the class and fills the registry.
from tapekit.arrays import constructors, functions, protocols

__all__ = ["constructors", "functions", "protocols"]
