"""Stacked leaves, whose dimension 0 is the layers. Stage 3 gathers and reduces one layer of them at a time."""
