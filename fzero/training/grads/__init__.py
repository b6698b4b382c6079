"""A step's gradients: the backward pass, and the reduce-scatter that follows it."""
