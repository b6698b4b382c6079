"""A DeepSpeed config as the arguments of `zero`."""
