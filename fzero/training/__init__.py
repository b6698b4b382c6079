"""ZeRO. `passes.py` has the algorithm, and `stages.py` says where the stages differ."""
