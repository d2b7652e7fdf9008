"""Finds the block that makes a derivative wrong, by testing each on its own."""
