"""`from_torch`: a `torch.optim.Optimizer` class as a pure transform."""
