"""Sweeps in bounded memory: time steps are computed again from snapshots, as a schedule says."""
