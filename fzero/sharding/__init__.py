"""Where each leaf lives: partition specs, layouts, and sharded tensors. Nothing here communicates."""
