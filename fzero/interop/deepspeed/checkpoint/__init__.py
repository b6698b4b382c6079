"""Reading the checkpoints of DeepSpeed's ZeRO, without DeepSpeed."""
