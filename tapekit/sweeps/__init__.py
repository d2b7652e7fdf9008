"""Runs plans over a graph: replay, and the derivative sweeps."""
