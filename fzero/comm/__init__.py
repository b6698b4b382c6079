"""Moving data between ranks: the differentiable collectives, `shard_map`, `shard` and `unshard`."""
