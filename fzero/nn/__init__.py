"""An `nn.Module` as a pure function of its parameters."""
