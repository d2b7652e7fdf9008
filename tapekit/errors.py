"""The errors that tapekit raises. Each is also the built-in error that NumPy users would catch."""

import numpy as np
import pyadjoint.checkpointing


class TapeError(Exception):
    """Base of every error that tapekit raises itself."""


class InputError(TapeError, ValueError):
    """An argument has the wrong shape, count, value or origin."""


class UnsupportedError(TapeError, TypeError):
    """What was asked would take a value off the tape."""


class MissingRuleError(TapeError, NotImplementedError):
    """A block lacks the rule that a sweep needs."""


class BranchError(TapeError):
    """At this point the program would take another path than the recorded one."""


class SolveError(TapeError, np.linalg.LinAlgError):
    """A solve failed, or its derivative does not exist."""


class TooLargeError(TapeError, MemoryError):
    """A result would not fit in memory."""


class CheckpointError(TapeError, pyadjoint.checkpointing.CheckpointError):
    """A schedule, a memory budget or a snapshot does not serve the tape."""


def locate(error: BaseException, where: str) -> None:
    """Say on `error` where it arose, and keep its type, which callers may be catching."""
    if isinstance(error, TapeError) and error.args:
        error.args = (f"{error.args[0]}\n  in {where}", *error.args[1:])
    else:
        error.add_note(f"tapekit: in {where}")
