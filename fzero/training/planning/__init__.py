"""`trainer.plan`: one rank runs the real step on tensors that have no values, and its memory is counted."""
