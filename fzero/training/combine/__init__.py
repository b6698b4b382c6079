"""How a loss, a result or a buffer combines over microbatches, so that it equals that of the whole batch."""
