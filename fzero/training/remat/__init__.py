"""`remat=`: running layers again in backward, instead of keeping their activations."""
