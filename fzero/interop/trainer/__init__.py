"""`with_zero`: the Trainer of transformers, and those of TRL, on sharded state."""
