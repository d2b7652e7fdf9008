"""The tape, its blocks and sub-tapes, and functionals on it."""
