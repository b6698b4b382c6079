"""Reductions along split dimensions in `tree_map`, with the collectives of all leaves joined."""
