"""What surrounds a step: loading data, checkpoints, pre-emption and tuning. It is built on public names."""
