"""Keeping the Python state of local workers equal to the program's, as it would be under a launcher."""
