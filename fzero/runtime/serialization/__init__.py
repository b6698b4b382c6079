"""Pickling a user's function for another process, and finding the Python state that it can reach."""
