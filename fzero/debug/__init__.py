"""Seeing what happens: memory plans, traces and pictures."""
