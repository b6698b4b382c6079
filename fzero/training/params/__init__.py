"""A step's parameters: all-gathering them on use, freeing them again, and casting them."""
