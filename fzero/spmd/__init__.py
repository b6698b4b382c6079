"""Placement and collectives: where each leaf lives, and per-rank programs over its blocks."""
