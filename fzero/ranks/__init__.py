"""Ranks: the processes of a mesh, how they agree, and how bytes move between them."""
