"""Keeps the blocks of Firedrake and DOLFINx from giving a wrong number without an error.

Begin at `guard.py`, which a path asks before it sweeps. It refuses what `reads.py` saw a block read
without declaring it, and runs `trials.py` on the `samples.py` of each line of the user's code.
"""
