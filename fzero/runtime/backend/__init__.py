"""torch.distributed, with checks: ranks agree on a collective before it starts, and a hang names its rank."""
