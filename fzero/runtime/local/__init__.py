"""Local workers: the ranks that a notebook or a plain script starts and controls."""
