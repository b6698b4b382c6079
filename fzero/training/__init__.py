"""ZeRO. Start with `algorithm.py`."""
